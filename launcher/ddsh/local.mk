bin_PROGRAMS += launcher/ddsh/ddsh
launcher_ddsh_ddsh_SOURCES = launcher/ddsh/main.c \
	launcher/ddsh/command.c launcher/ddsh/command.h \
	launcher/ddsh/groups.c launcher/ddsh/groups.h \
	launcher/ddsh/interrupt.c launcher/ddsh/interrupt.h \
	launcher/ddsh/options.c launcher/ddsh/options.h \
	launcher/ddsh/output.c launcher/ddsh/output.h \
	launcher/ddsh/run.c launcher/ddsh/run.h \
	launcher/ddsh/targets.c launcher/ddsh/targets.h
launcher_ddsh_ddsh_LDADD = launcher/spawn/libspawn.la launcher/os/libos.la \
	hostfiles/libhostfiles.la base/libbase.la
