noinst_LTLIBRARIES += hostfiles/libhostfiles.la
hostfiles_libhostfiles_la_SOURCES = \
	hostfiles/deepspeed.h hostfiles/deepspeed_env.c hostfiles/deepspeed_filter.c \
	hostfiles/host_index.c hostfiles/host_index.h \
	hostfiles/host_line.c hostfiles/host_line.h \
	hostfiles/hostlist.c hostfiles/hostlist.h \
	hostfiles/hosts.c hostfiles/hosts.h hostfiles/hosts_read.c \
	hostfiles/slurm.c hostfiles/slurm.h \
	hostfiles/text_file.c hostfiles/text_file.h

hostfiles_test_libs = hostfiles/libhostfiles.la base/libbase.la $(CMOCKA_LIBS)
unit_tests += tests/unit/test_hostlist tests/unit/test_hosts tests/unit/test_slurm
tests_unit_test_hostlist_LDADD = $(hostfiles_test_libs)
tests_unit_test_hosts_LDADD = $(hostfiles_test_libs)
tests_unit_test_slurm_LDADD = $(hostfiles_test_libs)
