#include "launcher/agent/program.h"

#include <fnmatch.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/core/template.h"
#include "launcher/doctor/examine.h"
#include "launcher/os/process.h"

enum { SCRIPT_LIMIT_BYTES = 16 << 20, HEAD_BYTES = 256 };

/* The first line of a file, or "". The caller frees it. */
static char *read_head(const char *path)
{
    struct buffer head = {0};
    struct error unused; /* most files are past this limit, and the start is there all the same */
    file_read(path, HEAD_BYTES, &head, &unused);
    buffer_truncate(&head, strcspn(buffer_text(&head), "\n"));
    return buffer_take(&head);
}

static bool wants_python(const struct job *job)
{
    const char *name = job->command.items[0];
    if (job->run_mode == RUN_PROGRAM || job->run_mode == RUN_MODULE)
        return job->run_mode == RUN_MODULE;
    if (text_ends_with(name, ".py"))
        return true;
    if (job->run_mode == RUN_BY_NAME || access(name, F_OK) < 0)
        return false;
    char *head = read_head(name);
    bool is_other = text_starts_with(head, "\177ELF") ||
                    (text_starts_with(head, "#!") && !strstr(head, "python"));
    free(head);
    return !is_other;
}

static void hash_script(const char *path, struct token *hash)
{
    struct buffer text = {0};
    struct error unused;
    if (file_read(path, SCRIPT_LIMIT_BYTES, &text, &unused) == 0)
        crypto_generichash(hash->bytes, sizeof hash->bytes, (uint8_t *)text.data, text.length, NULL,
                           0);
    buffer_free(&text);
}

static int resolve_python(const struct job *job, const struct strv *env, struct program *program,
                          struct error *error)
{
    const char *name = job->command.items[0], *chosen = strv_getenv(env, "PYTHON_EXEC");
    char *python = process_find_python(chosen, strv_getenv(env, "PATH"));
    if (!python)
        return error_set(error, "cannot find %s; --setup 'conda activate NAME' can provide it",
                         chosen ? chosen : "python3");
    strv_take(&program->argv, python);
    strv_add(&program->argv, "-u");
    if (job->run_mode == RUN_MODULE)
        strv_add(&program->argv, "-m");
    else if (access(name, R_OK) < 0)
        return error_errno(error, "cannot read %s in %s", name, strv_getenv(env, "PWD"));
    else
        hash_script(name, &program->script);
    if (job->run_mode != RUN_MODULE && *name == '-')
        strv_add(&program->argv, "--");
    strv_add(&program->argv, name);
    return 0;
}

static const char *advise_on(const char *name)
{
    if (strchr(name, ' '))
        return "; no shell reads the command, so leave out the quotes or use sh -c";
    if (fnmatch("@(doctor|status|attach|logs|stop)", name, FNM_EXTMATCH) == 0)
        return "; ddlaunch's own commands go before the flags";
    return strchr(name, '=') ? "; a variable goes after --env" : "";
}

static int resolve_executable(const struct job *job, const struct strv *env,
                              struct program *program, struct error *error)
{
    const char *name = job->command.items[0];
    char *found = process_find_program(name, strv_getenv(env, "PATH"));
    bool is_on_path = found && !strchr(name, '/');
    if (!found)
        found = process_find_program(name, ".");
    if (!found && access(name, F_OK) == 0)
        return error_set(error, "%s is not executable", name);
    if (!found && strcmp(name, "ddtrain") == 0)
        return error_set(error, "cannot find ddtrain: install ddlaunch on the node too, or on a "
                                "disk that it shares, so that ddtrain is on the PATH there");
    if (!found)
        return error_set(error, "cannot find %s, on the PATH or in %s%s", name,
                         strv_getenv(env, "PWD"), advise_on(name));
    /* An installed command's first line names its own machine's interpreter. */
    char *head = is_on_path ? NULL : read_head(found);
    if (head && text_starts_with(head, "#!"))
        hash_script(found, &program->script);
    strv_add(&program->argv, is_on_path ? name : found);
    free(head);
    free(found);
    return 0;
}

int program_resolve(const struct job *job, const struct strv *env, struct program *program,
                    struct error *error)
{
    if (job->run_mode == RUN_DOCTOR) {
        strv_take(&program->argv, xasprintf("/proc/%d/exe", getpid()));
        strv_add(&program->argv, EXAMINE_FLAG);
        if (!job->policy.has_one_launcher)
            strv_add(&program->argv, "--each-node-prints");
        return 0;
    }
    program->is_python = wants_python(job);
    if ((program->is_python ? resolve_python : resolve_executable)(job, env, program, error) < 0)
        return -1;
    strv_add_all(&program->argv, job->command.items + 1);
    return 0;
}

bool program_is_launcher(const struct job *job)
{
    static const char *const launchers[] = {"torchrun", "deepspeed", "accelerate",
                                            "torch.distributed.run", "torch.distributed.launch"};
    char *const *words = job->command.items;
    bool is_module = job->command.count > 2 && strcmp(words[1], "-m") == 0;
    const char *name = is_module ? words[2] : basename(words[0]);
    for (size_t i = 0; i < COUNT_OF(launchers); i++)
        if (strcmp(name, launchers[i]) == 0)
            return true;
    return false;
}

void program_arguments(const struct program *program, const struct job *job, int local_rank,
                       struct strv *argv)
{
    char *number = xasprintf("%d", local_rank);
    const struct template_value macro = {"local_rank", number};
    for (size_t i = 0; i < program->argv.count; i++)
        strv_take(argv, template_expand(program->argv.items[i], &macro, job->replaces_macros));
    free(number);
}
