# The CUDA backend is built where nvcc, cuBLASLt, cuDNN and NCCL are found.
AC_DEFUN([DD_CUDA], [
AC_ARG_WITH([cuda], [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
  [the CUDA toolkit (default: that of nvcc, if there is one); --without-cuda builds no GPU backend])])
AC_ARG_WITH([cudnn], [AS_HELP_STRING([--with-cudnn=DIR], [cuDNN, if it is not beside the toolkit])])
AC_ARG_WITH([nccl], [AS_HELP_STRING([--with-nccl=DIR], [NCCL, if it is not beside the toolkit])])
AC_ARG_VAR([CUDA_ARCHS], [the GPUs to compile for (default: those of 80 86 89 90 100 that nvcc knows)])

have_cuda=no
AS_IF([test "$enable_trainer" = no || test -z "$with_cuda" -a "$enable_sanitizers" = yes],
      [with_cuda=no])
AS_IF([test "$with_cuda" != no], [
  AS_CASE([$with_cuda], [""|yes], [dd_path=$PATH:/usr/local/cuda/bin], [dd_path=$with_cuda/bin])
  AC_PATH_PROG([NVCC], [nvcc], [], [$dd_path])
  dd_missing=
  AS_IF([test -n "$NVCC"], [DD_CUDA_LIBRARIES], [dd_missing=" nvcc"])
  AS_IF([test -z "$dd_missing"], [have_cuda=yes; DD_CUDA_TARGETS],
        [test -n "$with_cuda"], [AC_MSG_ERROR([the CUDA backend needs:$dd_missing])],
        [AC_MSG_WARN([building without the CUDA backend, which needs:$dd_missing])])
])
AM_CONDITIONAL([CUDA], [test "$have_cuda" = yes])
])

# NVIDIA's Python packages have no libNAME.so, so cuDNN and NCCL are linked by their full names.
AC_DEFUN([DD_CUDA_LIBRARIES], [
dd_toolkit=$(dirname "$(dirname "$(readlink -f "$NVCC")")")
for dd_root in $with_cudnn $with_nccl "$dd_toolkit" "$dd_toolkit"/targets/*; do
  test "$dd_root" != /usr || continue
  test -d "$dd_root/include" && CUDA_CPPFLAGS="$CUDA_CPPFLAGS -isystem $dd_root/include"
  for dd_folder in "$dd_root/lib64" "$dd_root/lib"; do
    test -d "$dd_folder" && CUDA_LDFLAGS="$CUDA_LDFLAGS -L$dd_folder -Wl,-rpath,$dd_folder"
  done
done
AC_SUBST([CUDA_CPPFLAGS])
AC_SUBST([CUDA_LDFLAGS])
DD_CUDA_NEED([CUDA 12 or later], [cuda_runtime_api.h], [CUDART_VERSION >= 12000], [cudaGetLastError()],
             [-lcudart_static -ldl -lrt -lpthread])
DD_CUDA_NEED([cuBLASLt], [cublasLt.h], [1], [cublasLtGetVersion()], [-lcublasLt])
DD_CUDA_NEED([cuDNN 9.19 or later], [cudnn.h], [CUDNN_VERSION >= 91900], [cudnnGetVersion()],
             [-l:libcudnn.so.9])
DD_CUDA_NEED([NCCL 2.19 or later], [nccl.h], [NCCL_VERSION_CODE >= 21900], [ncclGetVersion(0)],
             [-l:libnccl.so.2])
])

# DD_CUDA_NEED(NAME, HEADER, CONDITION, CALL, LIBRARIES)
AC_DEFUN([DD_CUDA_NEED], [
AC_MSG_CHECKING([for $1])
dd_saved_cppflags=$CPPFLAGS dd_saved_libs=$LIBS
CPPFLAGS="$CPPFLAGS $CUDA_CPPFLAGS" LIBS="$CUDA_LDFLAGS $5"
AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <$2>]], [[_Static_assert($3, "too old"); return $4;]])],
               [AC_MSG_RESULT([yes])],
               [AC_MSG_RESULT([no]); dd_missing="${dd_missing:+$dd_missing,} $1"])
CPPFLAGS=$dd_saved_cppflags LIBS=$dd_saved_libs
])

# Machine code for each, and the last one's PTX for GPUs that came after it.
AC_DEFUN([DD_CUDA_TARGETS], [
AS_IF([test -z "$CUDA_ARCHS"],
      [CUDA_ARCHS=$("$NVCC" --list-gpu-code | sed -En 's/^sm_(80|86|89|90|100)$/\1/p' | sort -n | xargs)])
for dd_arch in $CUDA_ARCHS; do
  CUDA_TARGETS="$CUDA_TARGETS -gencode=arch=compute_$dd_arch,code=sm_$dd_arch"
done
AC_SUBST([CUDA_TARGETS], ["$CUDA_TARGETS -gencode=arch=compute_$dd_arch,code=compute_$dd_arch"])
AC_MSG_NOTICE([compiling the CUDA backend for: $CUDA_ARCHS])
])
