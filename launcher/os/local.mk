noinst_LTLIBRARIES += launcher/os/libos.la
launcher_os_libos_la_SOURCES = \
	launcher/os/capture.c launcher/os/capture.h \
	launcher/os/children.c launcher/os/children.h \
	launcher/os/process.c launcher/os/process.h
launcher_os_libos_la_LIBADD = $(EVENT_LIBS)
