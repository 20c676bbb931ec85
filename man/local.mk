# A command's page is its --help, with the sections of man/NAME.h2m added.
man_MANS = man/ddlaunch-hosts.5
if MAN_PAGES
help_pages = man/ddlaunch.1 man/ddsh.1
man/ddlaunch.1: launcher/cli/ddlaunch$(EXEEXT)
man/ddsh.1: launcher/ddsh/ddsh$(EXEEXT)

if TRAINER
ddtrain_pages = man/ddtrain.1 man/ddtrain-bench.1 man/ddtrain-generate.1 man/ddtrain-selfcheck.1
help_pages += $(ddtrain_pages)
$(ddtrain_pages): ddtrain$(EXEEXT)
if HAVE_PYTHON
help_pages += man/ddprepare.1
man/ddprepare.1: trainer/prepare/ddprepare/cli.py
man/ddprepare.1: page_program = env PYTHONPATH=$(srcdir)/trainer/prepare $(PYTHON) -Bm ddprepare
endif
endif

man_MANS += $(help_pages)
CLEANFILES += $(help_pages)

page_program = ./$(filter-out %.h2m,$^) $(word 2,$(subst -, ,$*))
$(help_pages): man/%.1: man/%.h2m
	$(AM_V_GEN)$(MKDIR_P) man
	$(AM_V_at)COLUMNS=200 $(HELP2MAN) --no-info --include=$< --output=$@ --source='$(PACKAGE_STRING)' \
		--version-string=$(PACKAGE_VERSION) '$(page_program)'
endif
