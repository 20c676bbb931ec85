/* Which of the current directory's files --sync sends. Git is asked, in a repository or not, since
 * only git reads .gitignore exactly as git does. */
#pragma once

#include "base/error.h"
#include "base/strv.h"

/* Plain paths, sorted. Some may be of files that have been deleted. */
int listing_make(struct strv *paths, struct error *error);
