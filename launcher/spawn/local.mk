# The part that the agent uses too, which has no need of libssh.
noinst_LTLIBRARIES += launcher/spawn/liblocal.la
launcher_spawn_liblocal_la_SOURCES = \
	launcher/spawn/docker.c launcher/spawn/docker.h \
	launcher/spawn/local.c launcher/spawn/local.h \
	launcher/spawn/piped.c launcher/spawn/piped.h \
	launcher/spawn/tail.c launcher/spawn/tail.h

noinst_LTLIBRARIES += launcher/spawn/libspawn.la
launcher_spawn_libspawn_la_SOURCES = \
	launcher/spawn/agent_start.c launcher/spawn/agent_start.h \
	launcher/spawn/askpass.c launcher/spawn/askpass.h \
	launcher/spawn/bootstrap.c launcher/spawn/bootstrap.h \
	launcher/spawn/config_file.c launcher/spawn/config_file.h \
	launcher/spawn/deadline.c launcher/spawn/deadline.h \
	launcher/spawn/direct.c launcher/spawn/direct.h \
	launcher/spawn/hop.c launcher/spawn/hop.h \
	launcher/spawn/known_hosts.c launcher/spawn/known_hosts.h \
	launcher/spawn/openssh.c launcher/spawn/openssh.h \
	launcher/spawn/pattern.c launcher/spawn/pattern.h \
	launcher/spawn/plan.c launcher/spawn/plan.h \
	launcher/spawn/prompts.c launcher/spawn/prompts.h \
	launcher/spawn/relay.c launcher/spawn/relay.h \
	launcher/spawn/remote.c launcher/spawn/remote.h \
	launcher/spawn/srun.c launcher/spawn/srun.h
launcher_spawn_libspawn_la_LIBADD = launcher/spawn/liblocal.la $(SSH_LIBS) $(SODIUM_LIBS) $(EVENT_LIBS)

noinst_PROGRAMS += tests/e2e/start_agents
tests_e2e_start_agents_LDADD = launcher/spawn/libspawn.la hostfiles/libhostfiles.la \
	launcher/os/libos.la base/libbase.la
