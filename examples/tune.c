/* Fine-tunes a model through libddlora, alone or as each rank of a job.
 *
 *   cc tune.c -o tune $(pkg-config --cflags --libs ddlora)
 *   ./tune HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl run1
 */
#include <ddlora.h>
#include <stdio.h>

static void show(void *context, const struct ddlora_step *step)
{
    fprintf(context, "step %lld: loss %.4f\n", (long long)step->step, step->loss);
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: tune MODEL DATA OUT\n");
        return 2;
    }
    struct ddlora *job = ddlora_create();
    int failed = ddlora_set(job, "model", argv[1]) || ddlora_set(job, "data", argv[2]) ||
                 ddlora_set(job, "out", argv[3]) || ddlora_set(job, "batch", "8") ||
                 ddlora_train(job, show, stdout);
    if (failed)
        fprintf(stderr, "tune: %s\n", ddlora_error(job));
    ddlora_destroy(job);
    return failed;
}
