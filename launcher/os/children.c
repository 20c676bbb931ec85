#include "launcher/os/children.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "base/alloc.h"

struct watch {
    pid_t pid;
    children_exit_cb *callback;
    void *context;
};

struct children {
    struct event *sigchld;
    struct watch *watches;
    size_t count;
    struct watch orphans;
};

static struct watch *find(const struct children *children, pid_t pid)
{
    for (size_t i = 0; i < children->count; i++)
        if (children->watches[i].pid == pid)
            return &children->watches[i];
    return NULL;
}

void children_reap(struct children *children)
{
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
        const struct watch *found = find(children, pid);
        struct watch watch = found ? *found : children->orphans;
        children_forget(children, pid);
        if (watch.callback)
            watch.callback(watch.context, pid, status);
    }
}

static void sigchld_cb(evutil_socket_t number, short what, void *children)
{
    (void)number, (void)what;
    children_reap(children);
}

struct children *children_create(struct event_base *base)
{
    struct children *children = xcalloc(1, sizeof *children);
    children->sigchld = evsignal_new(base, SIGCHLD, sigchld_cb, children);
    event_add(children->sigchld, NULL);
    return children;
}

void children_destroy(struct children *children)
{
    if (!children)
        return;
    event_free(children->sigchld);
    free(children->watches);
    free(children);
}

struct event_base *children_base(const struct children *children)
{
    return event_get_base(children->sigchld);
}

void children_watch(struct children *children, pid_t pid, children_exit_cb *callback, void *context)
{
    children->watches =
        xreallocarray(children->watches, children->count + 1, sizeof *children->watches);
    children->watches[children->count++] = (struct watch){pid, callback, context};
}

void children_forget(struct children *children, pid_t pid)
{
    struct watch *watch = find(children, pid);
    if (watch)
        *watch = children->watches[--children->count];
}

bool children_is_watched(const struct children *children, pid_t pid)
{
    return find(children, pid) != NULL;
}

void children_on_orphan(struct children *children, children_exit_cb *callback, void *context)
{
    children->orphans = (struct watch){.callback = callback, .context = context};
}
