noinst_LTLIBRARIES += launcher/os/libos.la
launcher_os_libos_la_SOURCES = \
	launcher/os/capture.c launcher/os/capture.h \
	launcher/os/children.c launcher/os/children.h \
	launcher/os/lines.c launcher/os/lines.h \
	launcher/os/logfile.c launcher/os/logfile.h \
	launcher/os/peer.c launcher/os/peer.h \
	launcher/os/process.c launcher/os/process.h
launcher_os_libos_la_LIBADD = $(EVENT_LIBS)

unit_tests += tests/unit/test_lines
tests_unit_test_lines_LDADD = launcher/os/libos.la base/libbase.la $(CMOCKA_LIBS)
