unit_tests += tests/sim/simulate
tests_sim_simulate_SOURCES = tests/sim/simulate.c tests/sim/world.c tests/sim/world.h
tests_sim_simulate_LDADD = $(core_libs) $(CMOCKA_LIBS)
