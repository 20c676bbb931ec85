noinst_LTLIBRARIES += trainer/data/libdata.la
trainer_data_libdata_la_SOURCES = \
	trainer/data/chat.h \
	trainer/data/dataset.h \
	trainer/data/fingerprint.c trainer/data/fingerprint.h \
	trainer/data/json_fields.h \
	trainer/data/model_folder.c trainer/data/model_folder.h \
	trainer/data/order.c trainer/data/order.h \
	trainer/data/packer.c trainer/data/packer.h \
	trainer/data/safetensors.c trainer/data/safetensors.h \
	trainer/data/tokenizer.h \
	trainer/data/tokens.c trainer/data/tokens.h
# Whoever links this adds base/libbase.la.
trainer_data_libdata_la_LIBADD = $(JANSSON_LIBS) $(PCRE2_LIBS) $(XXHASH_LIBS)
