noinst_LTLIBRARIES += rendezvous/libstoreclient.la rendezvous/libstoreserver.la
rendezvous_libstoreclient_la_SOURCES = \
	rendezvous/store_client.c rendezvous/store_client.h rendezvous/store_protocol.h
rendezvous_libstoreserver_la_SOURCES = \
	rendezvous/store_keys.c rendezvous/store_keys.h \
	rendezvous/store_request.c rendezvous/store_request.h \
	rendezvous/store_server.c rendezvous/store_server.h \
	rendezvous/store_session.c rendezvous/store_session.h
rendezvous_libstoreserver_la_LIBADD = $(EVENT_LIBS)

noinst_PROGRAMS += tests/drivers/store_serve tests/drivers/store_ask tests/drivers/store_floor
tests_drivers_store_serve_LDADD = rendezvous/libstoreserver.la launcher/os/libos.la base/libbase.la
tests_drivers_store_ask_LDADD = rendezvous/libstoreclient.la base/libbase.la
tests_drivers_store_floor_LDADD = base/libbase.la
