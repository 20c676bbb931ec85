noinst_PROGRAMS += tests/drivers/slow_link
tests_drivers_slow_link_LDADD = base/libbase.la

# BENCH="launch sync" runs only those.
.PHONY: bench
bench:
	$(abs_top_srcdir)/scripts/bench $(BENCH)
