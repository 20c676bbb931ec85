/* ssh has no terminal under us, so it asks its questions through SSH_ASKPASS: this same program,
 * which passes each to the prompts of the process that started ssh. */
#pragma once

#include <stdint.h>

#define ASKPASS_SOCKET_VARIABLE "DDLAUNCH_ASKPASS"

enum askpass_kind {
    ASKPASS_SECRET,
    ASKPASS_PASSPHRASE, /* of a local key: the answer is good for every host */
    ASKPASS_VISIBLE,
    ASKPASS_NOTICE, /* nothing to answer */
};

/* One packet. The reply is the answer and a newline, or a closed socket for a refusal. */
struct askpass_question {
    enum askpass_kind kind;
    int32_t asker; /* ssh's pid */
    char text[4096];
};

enum { ASKPASS_ANSWER_LIMIT_BYTES = 4096 };

/* For the top of main. If ssh ran this program to ask something, it does so and exits. */
void askpass_dispatch(int argc, char **argv);
