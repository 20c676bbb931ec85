bin_PROGRAMS += launcher/cli/ddlaunch
launcher_cli_ddlaunch_SOURCES = \
	launcher/cli/adopt.c launcher/cli/adopt.h \
	launcher/cli/doctor.c launcher/cli/doctor.h \
	launcher/cli/flags.c launcher/cli/flags.h \
	launcher/cli/jobs.c launcher/cli/jobs.h \
	launcher/cli/main.c \
	launcher/cli/run.c launcher/cli/run.h \
	launcher/cli/settings.c launcher/cli/settings.h \
	launcher/cli/settings_environment.c \
	launcher/cli/settings_hosts.c \
	launcher/cli/settings_rendezvous.c \
	launcher/cli/settings_sync.c \
	launcher/cli/settings_slurm.c \
	launcher/cli/slurm_step.c launcher/cli/slurm_step.h \
	launcher/cli/status.c launcher/cli/status.h \
	launcher/cli/status_table.c launcher/cli/status_table.h \
	launcher/cli/status_view.c launcher/cli/status_view.h \
	launcher/cli/viewer.c launcher/cli/viewer.h
launcher_cli_ddlaunch_LDADD = launcher/keeper/libkeeper.la launcher/spawn/libspawn.la \
	launcher/sync/libsync.la launcher/node/libnode.la $(core_libs)
AM_CPPFLAGS += -DAGENT_FOLDER='"$(call from_bindir,$(pkglibexecdir))"'
