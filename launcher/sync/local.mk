noinst_LTLIBRARIES += launcher/sync/libsync.la
launcher_sync_libsync_la_SOURCES = \
	launcher/sync/entries.c launcher/sync/entries.h \
	launcher/sync/listing.c launcher/sync/listing.h \
	launcher/sync/mirror.c launcher/sync/mirror.h \
	launcher/sync/pull.c launcher/sync/pull.h launcher/sync/pull_serve.c \
	launcher/sync/snapshot.c launcher/sync/snapshot.h \
	launcher/sync/stream.c launcher/sync/stream.h \
	launcher/sync/tree.c launcher/sync/tree.h

unit_tests += tests/fuzz/pull
tests_fuzz_pull_LDADD = launcher/sync/libsync.la $(core_libs) $(FUZZ_LIBS)
