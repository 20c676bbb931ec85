/* ddtrain: the command line over libddlora, of which it uses only the public header. */
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "trainer/cli/progress.h"

enum { EXIT_USAGE = 2, EXIT_STOPPED = 75, MAX_NAME_BYTES = 64, HELP_COLUMN = 25 };

struct session {
    struct ddlora *job;
    const struct command *command;
    struct progress progress;
    bool json;
};

struct command {
    const char *name;
    enum ddlora_command id;
    enum ddlora_status (*run)(struct session *session);
    const char *usage, *examples; /* the man pages and the completion are made from the help */
};

static struct ddlora *volatile signalled_job;

static void print_note(void *context, const char *text, size_t length)
{
    progress_break(context);
    fprintf(stderr, "ddtrain: %.*s\n", (int)length, text);
}

static void print_piece(void *context, const char *text, size_t length)
{
    (void)context;
    fwrite(text, 1, length, stdout);
    fflush(stdout);
}

static void print_line(void *context, const char *text, size_t length)
{
    print_piece(context, text, length);
    putchar('\n');
}

static void print_speed(void *context, const struct ddlora_speed *speed)
{
    double rate = (double)speed->tokens / speed->step_seconds;
    if (!((const struct session *)context)->json) {
        printf("%s, %s: %.0f tokens/s, %.3f s a step (%.3f computing, %.3f summing), loss %.4f, "
               "grad_norm %.4f, %zu MiB planned\n",
               speed->device, speed->dtype, rate, speed->step_seconds, speed->compute_seconds,
               speed->sum_seconds, speed->loss, speed->grad_norm, speed->planned_bytes >> 20);
        return;
    }
    json_t *object =
        json_pack("{si si so? ss ss sI sf sf sf sf sf sf sI}", "rank", speed->rank, "ranks",
                  speed->ranks, "host", json_string(speed->host), "device", speed->device, "dtype",
                  speed->dtype, "tokens", (json_int_t)speed->tokens, "tokens_per_second", rate,
                  "step_seconds", speed->step_seconds, "compute_seconds", speed->compute_seconds,
                  "sum_seconds", speed->sum_seconds, "loss", speed->loss, "grad_norm",
                  speed->grad_norm, "planned_bytes", (json_int_t)speed->planned_bytes);
    json_dumpf(object, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(object);
}

/* A reader that has stalled must not hold up the save. A write in progress restarts on the new
 * descriptor. */
static void drop_stalled_progress(void)
{
    int saved_errno = errno;
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO, .events = POLLOUT}, 1, 0) == 0) {
        int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
        dup2(nowhere, STDOUT_FILENO);
        close(nowhere);
    }
    errno = saved_errno;
}

static void on_signal(int number)
{
    struct ddlora *job = signalled_job;
    if (!job)
        return;
    if (number == SIGUSR1)
        ddlora_save(job);
    else if (ddlora_stop(job))
        drop_stalled_progress();
    else
        _exit(EXIT_STOPPED);
}

static enum ddlora_status run_train(struct session *session)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    signalled_job = session->job;
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* nohup's choice stands */
        sigaction(SIGHUP, &action, NULL);
    /* Neither a reader that has gone nor a file size limit is worth a run. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    enum ddlora_status status = ddlora_train(session->job, progress_show, &session->progress);
    signalled_job = NULL;
    return status;
}

static enum ddlora_status run_generate(struct session *session)
{
    enum ddlora_status status = ddlora_generate(session->job, print_piece, NULL);
    if (status == DDLORA_OK)
        putchar('\n');
    return status;
}

static enum ddlora_status run_selfcheck(struct session *session)
{
    ddlora_on_note(session->job, print_line, NULL);
    return ddlora_selfcheck(session->job);
}

static enum ddlora_status run_bench(struct session *session)
{
    return ddlora_bench(session->job, print_speed, session);
}

static const struct command commands[] = {
    {"train", DDLORA_TRAIN, run_train,
     "Usage: ddtrain --model DIR|NAME --data FILE --out DIR [OPTION...]\n"
     "  or:  ddtrain generate|selfcheck|bench [OPTION...]\n"
     "Fine-tunes a LoRA adapter for a Llama or Wan model. Running the same command\n"
     "again resumes.\n"
     "\n"
     "Commands:\n"
     "  generate   answer a prompt, with or without an adapter\n"
     "  selfcheck  check this device's results\n"
     "  bench      time training steps\n",
     "  $ ddtrain --model ./llama --data chats.jsonl --out run1\n"
     "  $ ddtrain --model ./wan --data prepared --out run2 --steps 8000\n"
     "  $ ddlaunch -H hosts ddtrain --model ./llama --data chats.jsonl --out run3\n"},
    {"generate", DDLORA_GENERATE, run_generate,
     "Usage: ddtrain generate --model DIR|NAME --prompt TEXT [OPTION...]\n"
     "Prints the model's answer, taking the likeliest token each time.\n",
     "  $ ddtrain generate --model ./llama --adapter run1 --prompt 'Who are you?'\n"},
    {"selfcheck", DDLORA_SELFCHECK, run_selfcheck,
     "Usage: ddtrain selfcheck [OPTION...]\n"
     "Compares this device's results with those of plain reference code.\n",
     "  $ ddtrain selfcheck --device cpu\n"},
    {"bench", DDLORA_BENCH, run_bench,
     "Usage: ddtrain bench [OPTION...]\n"
     "Times training steps on random weights. Unless told otherwise it takes 5 steps\n"
     "of one sample for each rank: smollm2-135m and 512 tokens on a CPU, llama-3.2-1b\n"
     "and 4096 on a GPU.\n",
     "  $ ddtrain bench --shape llama-3-8b --layers 2\n"
     "  $ ddlaunch -H hosts ddtrain bench --json\n"},
};

static void print_option(const char *name, const char *value, const char *help)
{
    int width = printf("  --%s%s%s", name, *value ? " " : "", value);
    if (width + 2 > HELP_COLUMN) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", help);
}

static void print_help(const struct command *command)
{
    printf("%s\nOptions:\n", command->usage);
    const struct ddlora_option *option;
    for (size_t i = 0; (option = ddlora_option(i)); i++)
        if (option->commands & command->id)
            print_option(option->name, option->value, option->help);
    if (command->id == DDLORA_BENCH)
        print_option("json", "", "print a line of JSON for each rank");
    print_option("version", "", "print the version");
    print_option("help", "", "print this help");
    printf("\nExamples:\n%s", command->examples);
}

static bool takes(const struct command *command, const char *name)
{
    const struct ddlora_option *option;
    for (size_t i = 0; (option = ddlora_option(i)); i++)
        if (strcmp(option->name, name) == 0)
            return option->commands & command->id;
    return false;
}

static int usage_error(const struct session *session, const char *problem, const char *subject)
{
    bool is_default = session->command == commands;
    fprintf(stderr, "ddtrain: %s%s (see ddtrain %s%s--help)\n", problem, subject,
            is_default ? "" : session->command->name, is_default ? "" : " ");
    return EXIT_USAGE;
}

/* Takes --name value or --name=value, with _ for - too. Returns 0 or an exit status. */
static int take_option(struct session *session, char ***next)
{
    const char *word = *(*next)++;
    size_t length = strcspn(word, "=");
    char name[MAX_NAME_BYTES] = "";
    if (strncmp(word, "--", 2) == 0 && length < sizeof name)
        for (size_t i = 2; i < length; i++)
            name[i - 2] = word[i] == '_' ? '-' : word[i];
    if (!takes(session->command, name))
        return usage_error(session, *word == '-' ? "unknown option " : "unexpected argument ",
                           word);
    if (!word[length] && !**next)
        return usage_error(session, "a value must follow ", word);
    if (ddlora_set(session->job, name, word[length] ? word + length + 1 : *(*next)++) != DDLORA_OK)
        return usage_error(session, ddlora_error(session->job), "");
    return 0;
}

static int run_command(struct session *session)
{
    enum ddlora_status status = session->command->run(session);
    progress_break(&session->progress);
    if (status == DDLORA_USAGE)
        return usage_error(session, ddlora_error(session->job), "");
    if (status != DDLORA_OK) {
        fprintf(stderr, "ddtrain: %s\n", ddlora_error(session->job));
        return status == DDLORA_STOPPED ? EXIT_STOPPED : EXIT_FAILURE;
    }
    if (ferror(stdout) && session->command->id != DDLORA_TRAIN) {
        fprintf(stderr, "ddtrain: cannot write the output: %s\n", strerror(errno));
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

static int run_words(struct session *session, char **words)
{
    while (*words) {
        if (strcmp(*words, "--help") == 0 || strcmp(*words, "-h") == 0) {
            print_help(session->command);
            return EXIT_SUCCESS;
        }
        if (strcmp(*words, "--version") == 0) {
            printf("ddtrain %s\n", ddlora_version());
            return EXIT_SUCCESS;
        }
        if (strcmp(*words, "--json") == 0 && session->command->id == DDLORA_BENCH) {
            session->json = true;
            words++;
        } else if (take_option(session, &words) != 0) {
            return EXIT_USAGE;
        }
    }
    return run_command(session);
}

int main(int argc, char **argv)
{
    /* By default an idle OpenMP thread spins for milliseconds, on a core that a peer may need. */
    if (!getenv("OMP_WAIT_POLICY"))
        setenv("GOMP_SPINCOUNT", "3000", 0);
    struct session session = {.job = ddlora_create(), .command = commands};
    char **words = argv + (argc > 0);
    for (size_t i = 0; argc > 1 && i < sizeof commands / sizeof *commands; i++) {
        if (strcmp(argv[1], commands[i].name) == 0) {
            session.command = &commands[i];
            words++;
        }
    }
    ddlora_on_note(session.job, print_note, &session.progress);
    int status = run_words(&session, words);
    ddlora_destroy(session.job);
    return status;
}
