noinst_LTLIBRARIES += trainer/ops/libops.la
trainer_ops_libops_la_SOURCES = \
	trainer/ops/backend.h trainer/ops/comm.h trainer/ops/element.h \
	trainer/ops/host_memory.c trainer/ops/host_memory.h \
	trainer/ops/reference.c trainer/ops/reference.h
