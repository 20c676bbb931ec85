# ddprepare as `make install` gives it: it runs under the user's own python3, with their PyTorch.
ddpreparedir = $(pkgdatadir)/ddprepare
ddprepare_DATA = $(wildcard $(srcdir)/trainer/prepare/ddprepare/*.py) \
	trainer/prepare/ddprepare/requirements.txt

bin_SCRIPTS += ddprepare
CLEANFILES += ddprepare
ddprepare: trainer/prepare/ddprepare.in Makefile
	$(AM_V_GEN)sed 's|@folder@|$(call from_bindir,$(pkgdatadir))|' $< >$@
