/* Between the keeper and the ddlaunch commands that watch it: wire.h's frames on a local socket,
 * each starting with one of these bytes. */
#pragma once

enum { VIEW_LIMIT_BYTES = 64 << 20, VIEW_INPUT_BYTES = 32768 };

enum view_kind {
    /* From the keeper. */
    VIEW_STDOUT = 'o',
    VIEW_STDERR = 'e',
    VIEW_LIVE_LINE = 'l',  /* unfinished text to keep at the foot of a terminal */
    VIEW_WANT_INPUT = 'i', /* answered by one VIEW_INPUT */
    VIEW_EXIT = 'x',       /* a byte: the viewer's exit status */
    VIEW_RANKS = 'r',      /* JSON; the answer to VIEW_STATUS */
    /* From a viewer. */
    VIEW_STATUS = '?',
    VIEW_SIGNAL = 'S', /* a byte: the signal that it got */
    VIEW_INPUT = 'I',  /* no bytes at the end of input */
    VIEW_TYPED = 'T',  /* the same from a terminal, which has echoed it */
    VIEW_WATCH = 'W',  /* send me output */
    VIEW_HANGUP = 'H', /* its terminal is gone */
};
