noinst_LTLIBRARIES += launcher/core/libcore.la
launcher_core_libcore_la_SOURCES = \
	launcher/core/channel.c launcher/core/channel.h \
	launcher/core/compare.c launcher/core/compare.h \
	launcher/core/contexts.c launcher/core/contexts.h \
	launcher/core/coordinator.c launcher/core/coordinator.h \
	launcher/core/diagnosis.c launcher/core/diagnosis.h launcher/core/diagnosis_checks.h \
	launcher/core/diagnosis_network.c launcher/core/diagnosis_nodes.c \
	launcher/core/dry_run.c launcher/core/dry_run.h \
	launcher/core/election.c launcher/core/election.h \
	launcher/core/gpu_faults.c launcher/core/gpu_faults.h \
	launcher/core/hangs.c launcher/core/hangs.h \
	launcher/core/history.c launcher/core/history.h \
	launcher/core/job.c launcher/core/job.h \
	launcher/core/lease.h \
	launcher/core/network.c launcher/core/network.h \
	launcher/core/pulse.c launcher/core/pulse.h \
	launcher/core/quorum.c launcher/core/quorum.h \
	launcher/core/rank_env.c launcher/core/rank_env.h \
	launcher/core/roster.c launcher/core/roster.h \
	launcher/core/round.c launcher/core/round.h \
	launcher/core/scene.c launcher/core/scene.h \
	launcher/core/stragglers.c launcher/core/stragglers.h \
	launcher/core/streams.c launcher/core/streams.h \
	launcher/core/template.c launcher/core/template.h \
	launcher/core/verdict.c launcher/core/verdict.h \
	launcher/core/watch.c launcher/core/watch.h

core_libs = launcher/core/libcore.la rendezvous/libcontrol.la hostfiles/libhostfiles.la \
	launcher/os/libos.la base/libbase.la $(JANSSON_LIBS)

unit_tests += tests/unit/test_link tests/unit/test_network tests/unit/test_verdict
tests_unit_test_link_LDADD = $(core_libs) $(CMOCKA_LIBS)
tests_unit_test_network_LDADD = $(core_libs) $(CMOCKA_LIBS)
tests_unit_test_verdict_LDADD = $(core_libs) $(CMOCKA_LIBS)

unit_tests += tests/unit/test_diagnosis tests/unit/test_watch tests/fuzz/heartbeat
tests_unit_test_diagnosis_LDADD = $(core_libs) $(CMOCKA_LIBS)
tests_unit_test_watch_LDADD = $(core_libs) $(CMOCKA_LIBS)
tests_fuzz_heartbeat_LDADD = $(core_libs) $(FUZZ_LIBS)
