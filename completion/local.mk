# bash-completion looks for a file with the command's name, and each command may be packaged alone.
completiondir = $(datadir)/bash-completion/completions
completion_DATA = $(addprefix completion/,$(notdir $(bin_PROGRAMS:$(EXEEXT)=) $(bin_SCRIPTS)))
CLEANFILES += $(completion_DATA)

$(completion_DATA): completion/ddlaunch.bash
	$(AM_V_GEN)$(MKDIR_P) completion && cp $< $@
