# A target is NAME.c, which defines LLVMFuzzerTestOneInput, with sample inputs in seeds/NAME/.
# `make check` runs each briefly from a fixed seed; scripts/fuzz runs one under libFuzzer.
check_LTLIBRARIES = tests/fuzz/libseeded.la
tests_fuzz_libseeded_la_SOURCES = tests/fuzz/seeded_main.c tests/fuzz/fuzz.h
FUZZ_LIBS = tests/fuzz/libseeded.la base/libbase.la

unit_tests += tests/fuzz/deepspeed_env tests/fuzz/host_file tests/fuzz/hostlist \
	tests/fuzz/nvidia_smi tests/fuzz/store_protocol
tests_fuzz_deepspeed_env_LDADD = hostfiles/libhostfiles.la $(FUZZ_LIBS)
tests_fuzz_host_file_LDADD = hostfiles/libhostfiles.la $(FUZZ_LIBS)
tests_fuzz_hostlist_LDADD = hostfiles/libhostfiles.la $(FUZZ_LIBS)
tests_fuzz_nvidia_smi_LDADD = launcher/node/libnode.la launcher/os/libos.la $(FUZZ_LIBS)
tests_fuzz_store_protocol_LDADD = rendezvous/libstoreserver.la $(FUZZ_LIBS)

unit_tests += tests/fuzz/slurm_job
tests_fuzz_slurm_job_LDADD = hostfiles/libhostfiles.la $(FUZZ_LIBS)

unit_tests += tests/fuzz/messages
tests_fuzz_messages_LDADD = tests/fuzz/libseeded.la $(core_libs)

if TRAINER
unit_tests += tests/fuzz/chat_template tests/fuzz/data_rows tests/fuzz/safetensors \
	tests/fuzz/prepared tests/fuzz/tokenizer
tests_fuzz_chat_template_LDADD = trainer/data/libdata.la $(FUZZ_LIBS)
tests_fuzz_data_rows_LDADD = trainer/data/libdata.la $(FUZZ_LIBS)
tests_fuzz_prepared_LDADD = trainer/data/libdata.la $(FUZZ_LIBS)
tests_fuzz_safetensors_LDADD = trainer/data/libdata.la $(FUZZ_LIBS)
tests_fuzz_tokenizer_LDADD = trainer/data/libdata.la $(FUZZ_LIBS)
endif
