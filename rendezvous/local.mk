noinst_LTLIBRARIES += rendezvous/libcontrol.la
rendezvous_libcontrol_la_SOURCES = \
	rendezvous/codec.c rendezvous/codec.h \
	rendezvous/control.c rendezvous/control.h \
	rendezvous/link.c rendezvous/link.h \
	rendezvous/timer.c rendezvous/timer.h \
	rendezvous/vitals.c rendezvous/vitals.h \
	rendezvous/wire.c rendezvous/wire.h
rendezvous_libcontrol_la_LIBADD = $(EVENT_LIBS) $(SODIUM_LIBS)
include_HEADERS += rendezvous/ddheartbeat.h
