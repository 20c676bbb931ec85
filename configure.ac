AC_INIT([ddlaunch], [0.4.1])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
AC_SYS_LARGEFILE
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
WARNINGS="-Wall -Wextra -Wshadow -Wformat=2 -Wvla"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AC_ARG_ENABLE([sanitizers], [AS_HELP_STRING([--enable-sanitizers], [build with ASan and UBSan])])
AS_IF([test "$enable_sanitizers" = yes],
      [SANITIZERS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_SUBST([SANITIZERS])

PKG_CHECK_MODULES([SODIUM], [libsodium])
PKG_CHECK_MODULES([JANSSON], [jansson])
PKG_CHECK_MODULES([XXHASH], [libxxhash >= 0.8])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes],
                  [AC_MSG_WARN([no cmocka: make check will have no tests to run])])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

DD_LAUNCHER
DD_TRAINER
DD_CUDA
DD_MAN_PAGES

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
