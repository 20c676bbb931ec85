noinst_LTLIBRARIES += trainer/ops/libops.la
trainer_ops_libops_la_SOURCES = \
	trainer/ops/backend.h trainer/ops/block.h trainer/ops/comm.h trainer/ops/element.h \
	trainer/ops/counts.h trainer/ops/gated.h trainer/ops/head.h \
	trainer/ops/host_limits.c trainer/ops/host_limits.h \
	trainer/ops/host_memory.c trainer/ops/host_memory.h \
	trainer/ops/reference.c trainer/ops/reference.h \
	trainer/ops/ulimits.c trainer/ops/ulimits.h

# The library's insides, which the unit tests link too.
noinst_LTLIBRARIES += trainer/libcore.la
trainer_libcore_la_SOURCES = \
	trainer/check/bench.c trainer/check/bench.h \
	trainer/check/bench_llama.c trainer/check/bench_model.h trainer/check/bench_wan.c \
	trainer/check/checks.h \
	trainer/check/model_checks.c \
	trainer/check/linear_checks.c \
	trainer/check/op_checks.c \
	trainer/check/random_llama.c trainer/check/random_llama.h \
	trainer/check/random_wan.c trainer/check/random_wan.h \
	trainer/check/random_weights.c trainer/check/random_weights.h \
	trainer/check/rig.c trainer/check/rig.h \
	trainer/check/selfcheck.c trainer/check/selfcheck.h \
	trainer/job/devices.c trainer/job/devices.h \
	trainer/job/group.c trainer/job/group.h \
	trainer/job/job.c trainer/job/job.h \
	trainer/job/options.c trainer/job/options.h \
	trainer/job/place.c trainer/job/place.h \
	trainer/job/signals.c trainer/job/signals.h \
	trainer/library/generate.c trainer/library/generate.h \
	trainer/models/adapter.c trainer/models/adapter.h \
	trainer/models/config.c trainer/models/config.h \
	trainer/models/family.c trainer/models/family.h \
	trainer/models/llama.c trainer/models/llama.h \
	trainer/models/llama_config.c trainer/models/llama_config.h \
	trainer/models/llama_family.c trainer/models/llama_family.h \
	trainer/models/llama_memory.c \
	trainer/models/llama_pass.c \
	trainer/models/optimizer.c trainer/models/optimizer.h \
	trainer/models/peft.c trainer/models/peft.h \
	trainer/models/plan.c trainer/models/plan.h \
	trainer/models/wan.c trainer/models/wan.h \
	trainer/models/wan_adapter.c trainer/models/wan_adapter.h \
	trainer/models/wan_config.c trainer/models/wan_config.h \
	trainer/models/wan_family.c trainer/models/wan_family.h \
	trainer/models/wan_input.c trainer/models/wan_input.h \
	trainer/models/wan_memory.c \
	trainer/models/wan_pass.c \
	trainer/models/weights.c trainer/models/weights.h \
	trainer/run/checkpoint.c trainer/run/checkpoint.h \
	trainer/run/history.c trainer/run/history.h \
	trainer/run/identity.c trainer/run/identity.h \
	trainer/run/output.c trainer/run/output.h \
	trainer/run/resume.c trainer/run/resume.h \
	trainer/run/run.c trainer/run/run.h \
	trainer/run/saver.c trainer/run/saver.h \
	trainer/run/shares.c trainer/run/shares.h \
	trainer/run/tensorboard.c trainer/run/tensorboard.h \
	trainer/run/train.c trainer/run/train.h
trainer_libcore_la_LIBADD = trainer/ops/libops.la trainer/data/libdata.la \
	rendezvous/libstoreclient.la base/libbase.la -ldl -lpthread

lib_LTLIBRARIES += trainer/libddlora.la
include_HEADERS += trainer/ddlora.h
pkgconfig_DATA += trainer/ddlora.pc
trainer_libddlora_la_SOURCES = trainer/library/ddlora.c
trainer_libddlora_la_LIBADD = trainer/libcore.la
trainer_libddlora_la_LDFLAGS = -version-info 0:0:0 -export-symbols-regex '^ddlora_'

bin_PROGRAMS += ddtrain
ddtrain_SOURCES = trainer/cli/ddtrain.c trainer/cli/progress.c trainer/cli/progress.h
ddtrain_LDADD = trainer/libddlora.la $(JANSSON_LIBS) -lm
if !SYSTEM_PREFIX
ddtrain_LDFLAGS = -Wl,-rpath,'$$ORIGIN/$(call from_bindir,$(libdir))'
endif

# A version script, since libtool's own export list hides nothing in a module linked as C++.
BACKEND_LDFLAGS = -module -avoid-version -shared \
	-Wl,--version-script=$(srcdir)/trainer/ops/backend.map

pkglib_LTLIBRARIES += trainer/cpu/ddlora-cpu.la
trainer_cpu_ddlora_cpu_la_SOURCES = \
	trainer/cpu/attention.c trainer/cpu/attention.h \
	trainer/cpu/backend.c \
	trainer/cpu/cpu.h \
	trainer/cpu/dit_rows.c trainer/cpu/dit_rows.h \
	trainer/cpu/dot.c trainer/cpu/dot.h \
	trainer/cpu/fetch.h \
	trainer/cpu/gloo_comm.cc trainer/cpu/gloo_comm.h \
	trainer/cpu/linear.c trainer/cpu/linear.h \
	trainer/cpu/loss.c trainer/cpu/loss.h \
	trainer/cpu/matmul.c trainer/cpu/matmul.h \
	trainer/cpu/operand.h \
	trainer/cpu/pack.c trainer/cpu/pack.h \
	trainer/cpu/product.c trainer/cpu/product.h \
	trainer/cpu/quick.h \
	trainer/cpu/rows.c trainer/cpu/rows.h \
	trainer/cpu/softmax.c trainer/cpu/softmax.h \
	trainer/cpu/term.h \
	trainer/cpu/tiles.c trainer/cpu/tiles.h
# Without the two -fno flags, loops that compare floats or take roots are not vectorised. clang
# leaves a few as they are even so.
trainer_cpu_ddlora_cpu_la_CFLAGS = $(AM_CFLAGS) -fopenmp -fno-math-errno -fno-trapping-math \
	-Wno-pass-failed
trainer_cpu_ddlora_cpu_la_LIBADD = trainer/ops/libops.la base/libbase.la -ldnnl -lgloo -lpthread \
	-lstdc++ -lm
trainer_cpu_ddlora_cpu_la_LDFLAGS = $(BACKEND_LDFLAGS) -fopenmp
# As C: libtool links C++ with -nostdlib, under which clang leaves out OpenMP's library.
trainer_cpu_ddlora_cpu_la_LINK = $(LINK) $(trainer_cpu_ddlora_cpu_la_LDFLAGS)

unit_tests += tests/unit/test_tiles
tests_unit_test_tiles_SOURCES = tests/unit/test_tiles.c trainer/cpu/dot.c trainer/cpu/matmul.c \
	trainer/cpu/pack.c trainer/cpu/tiles.c
tests_unit_test_tiles_CFLAGS = $(trainer_cpu_ddlora_cpu_la_CFLAGS)
tests_unit_test_tiles_LDADD = base/libbase.la $(CMOCKA_LIBS) -ldnnl -lm

unit_tests += tests/unit/test_trainer tests/fuzz/checkpoint
tests_unit_test_trainer_SOURCES = tests/unit/test_trainer.c
tests_unit_test_trainer_LDADD = trainer/libcore.la $(CMOCKA_LIBS)
tests_fuzz_checkpoint_LDADD = trainer/libcore.la $(FUZZ_LIBS)
