noinst_PROGRAMS += tests/drivers/slow_link

# BENCH="launch sync" runs only those.
.PHONY: bench
bench:
	$(abs_top_srcdir)/scripts/bench $(BENCH)
