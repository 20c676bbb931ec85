# The part of `ddlaunch doctor` that runs on the nodes, inside the agent's file.
launcher_agent_ddagent_SOURCES += \
	launcher/doctor/errand.c launcher/doctor/errand.h \
	launcher/doctor/examine.c launcher/doctor/examine.h \
	launcher/doctor/facts.c launcher/doctor/facts.h \
	launcher/doctor/ring.c launcher/doctor/ring.h
launcher_agent_ddagent_LDADD += rendezvous/libstoreclient.la -lpthread
