#include "trainer/cli/progress.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { MAX_BAR = 30, MIN_BAR = 5 };
static const double memory = 0.9;

struct text {
    char text[128];
};

/* 0 off a terminal. ddlaunch tells what its label leaves of the line. */
static int free_columns(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0)
        return size.ws_col ? size.ws_col : 80;
    const char *columns = getenv("DDLAUNCH_TERMINAL");
    if (!columns)
        return 0;
    long left = strtol(columns, NULL, 10);
    return left < 20 ? 20 : left > 1000 ? 1000 : (int)left;
}

static struct text time_left(const struct progress *progress, const struct ddlora_step *step)
{
    long long seconds =
        llround((double)(step->steps - step->step) * progress->seconds / progress->steps);
    struct text out;
    if (seconds >= 3600)
        snprintf(out.text, sizeof out.text, "%lldh%02lldm", seconds / 3600, seconds / 60 % 60);
    else
        snprintf(out.text, sizeof out.text, "%lldm%02llds", seconds / 60, seconds % 60);
    return out;
}

static void print_line(const struct progress *progress, const struct ddlora_step *step)
{
    printf("step %lld/%lld  loss %.4f  grad_norm %.3f  lr %.2e  %.0f tokens/s  %s left",
           (long long)step->step, (long long)step->steps, step->loss, step->grad_norm, step->lr,
           (double)step->tokens / step->seconds, time_left(progress, step).text);
    if (!isnan(step->eval_loss))
        printf("  eval_loss %.4f", step->eval_loss);
    putchar('\n');
}

static void draw_bar(struct progress *progress, const struct ddlora_step *step, int columns)
{
    char figures[256], line[sizeof figures + MAX_BAR + 4] = "";
    int length = snprintf(figures, sizeof figures, "%lld/%lld  loss %.4f  %.0f tokens/s  %s left",
                          (long long)step->step, (long long)step->steps, step->loss,
                          progress->tokens / progress->seconds, time_left(progress, step).text);
    /* Room for the figures to grow, so that the bar's end stays still. */
    int bar = columns - (length + 7) / 4 * 4;
    bar = bar > MAX_BAR ? MAX_BAR : bar;
    if (bar >= MIN_BAR) {
        snprintf(line, sizeof line, "[%*s] ", bar, "");
        memset(line + 1, '#', (size_t)(bar * step->step / step->steps));
    }
    snprintf(line + strlen(line), sizeof line - strlen(line), "%s", figures);
    progress->drawn = printf("\r%-*.*s", progress->drawn, columns - 1, line) - 1;
}

void progress_show(void *context, const struct ddlora_step *step)
{
    struct progress *progress = context;
    progress->tokens = progress->tokens * memory + (double)step->tokens;
    progress->seconds = progress->seconds * memory + step->seconds;
    progress->steps = progress->steps * memory + 1;
    int columns = free_columns();
    if (columns == 0) {
        print_line(progress, step);
    } else {
        draw_bar(progress, step, columns);
        if (!isnan(step->eval_loss) && step->step < step->steps) {
            progress_break(progress);
            printf("held-out loss at step %lld: %.4f\n", (long long)step->step, step->eval_loss);
        }
    }
    fflush(stdout);
}

void progress_break(struct progress *progress)
{
    if (progress->drawn > 0)
        putchar('\n');
    progress->drawn = 0;
    fflush(stdout);
}
