# The commands' man pages are made by running them with --help.
AC_DEFUN([DD_MAN_PAGES], [
AC_PATH_PROG([HELP2MAN], [help2man])
AS_IF([test "$cross_compiling" = yes], [HELP2MAN=])
AS_IF([test -z "$HELP2MAN"], [AC_MSG_WARN([building no man pages, which need help2man])])
AM_CONDITIONAL([MAN_PAGES], [test -n "$HELP2MAN"])
AM_PATH_PYTHON([3.10], [], [:])
AM_CONDITIONAL([HAVE_PYTHON], [test "$PYTHON" != :])
])
