#include "trainer/data/chat_template.h"

#include <stdlib.h>

#include "trainer/data/jinja.h"
#include "trainer/data/json_fields.h"

#define MARK "Qz7"

/* A trial has a letter for each message: the role's first, in capitals for an empty message. */
static const struct trial {
    const char *roles;
    bool unusual; /* a template may turn it down */
} TRIALS[] = {
    {"u", false},
    {"ua", false},
    {"uauau", false},
    {"su", true},
    {"suaua", true},
    {"Sua", true},
    {"UA", true},
    {"uuaa", true},
    {"aua", true},
    {"ssuasua", true},
    {"uauauauauauauauauauauauauauauauauauauauauauaua", false},
};

struct template_under_test {
    const char *source;
    json_t *variables;
    struct arena *arena;
};

/* Contents differ from each other, and have whitespace inside and around them if `padded`. */
static struct conversation make_conversation(struct arena *arena, const char *roles, bool padded)
{
    size_t count = strlen(roles);
    struct chat_message *messages = arena_array(arena, count, sizeof *messages);
    for (size_t i = 0; i < count; i++) {
        const char *text = strchr("SUA", roles[i]) ? ""
                           : padded ? arena_printf(arena, "\n Text  %zu\r\n\n<b>é</b>.\t\n", i)
                                    : MARK;
        enum chat_role role = strchr("sS", roles[i])   ? CHAT_SYSTEM
                              : strchr("uU", roles[i]) ? CHAT_USER
                                                       : CHAT_ASSISTANT;
        messages[i] = (struct chat_message){.role = role, .text = text, .length = strlen(text)};
    }
    return (struct conversation){messages, count, messages[count - 1].role == CHAT_USER};
}

static int render(const struct template_under_test *template, struct conversation conversation,
                  const char **text, struct error *error)
{
    json_t *variables = json_copy(template->variables), *messages = json_array();
    for (size_t i = 0; i < conversation.count; i++) {
        const struct chat_message *message = &conversation.messages[i];
        json_array_append_new(messages, json_pack("{ss ss}", "role", CHAT_ROLE_NAMES[message->role],
                                                  "content", message->text));
    }
    json_object_set_new(variables, "messages", messages);
    json_object_set_new(variables, "add_generation_prompt",
                        json_boolean(conversation.wants_answer));
    json_object_set_new(variables, "tools", json_null());
    json_object_set_new(variables, "documents", json_null());
    struct buffer out = {0};
    int result = jinja_render(template->source, variables, &out, error);
    *text = arena_strdup(template->arena, buffer_text(&out));
    buffer_free(&out);
    json_decref(variables);
    return result;
}

/* What a rendering has from the start of the system turn's content up to `end`, or NULL. */
static const char *system_text(struct arena *arena, const struct chat_format *format,
                               const char *text, const char *end)
{
    const char *header =
        arena_printf(arena, "%ssystem%s%s", format->opener,
                     format->role_closer ? format->role_closer : "", format->after_role);
    const char *start = strstr(text, header);
    const char *stop = start ? strstr(start += strlen(header), end) : NULL;
    return stop ? arena_copy(arena, start, (size_t)(stop - start)) : NULL;
}

static int guess_format(const struct template_under_test *template, struct tokenizer *tokenizer,
                        struct chat_format *format, struct error *error)
{
    struct arena *arena = template->arena;
    struct conversation question = make_conversation(arena, "u", true);
    const char *alone, *with_system;
    if (render(template, question, &alone, error) != 0 ||
        render(template, make_conversation(arena, "su", false), &with_system, error) < 0)
        return -1;
    const struct chat_format *llama3 = chat_format_find("llama3");
    *format = strstr(alone, llama3->opener) ? *llama3 : *chat_format_find("chatml");
    const char *first_turn = strstr(alone, format->opener);
    if (!first_turn)
        return error_set(error, "it is neither Llama 3's nor ChatML");
    format->bos =
        tokenizer_added_id(tokenizer, arena_copy(arena, alone, (size_t)(first_turn - alone)));
    format->trims = !strstr(alone, question.messages[0].text);
    format->default_system = system_text(arena, format, alone, format->closer);
    format->system_preamble = system_text(arena, format, with_system, MARK);
    if (format->role_closer && format->system_preamble && *format->system_preamble)
        format->name = "llama3.1";
    return chat_format_bind(format, tokenizer, error);
}

/* 1 if the format gives exactly the tokens of the text, 0 if not, or -1. */
static int gives(const struct chat_format *format, struct conversation conversation,
                 const char *text, struct error *error)
{
    struct tokens theirs = {0};
    struct sample ours = {0};
    int result = -1;
    if (!tokenizer_encode(format->tokenizer, text, 0, strlen(text), SPECIALS_AS_TOKENS, &theirs,
                          error) &&
        !chat_format_encode(format, conversation, &ours, error))
        result = theirs.count == ours.tokens.count &&
                 memcmp(theirs.ids, ours.tokens.ids, theirs.count * sizeof *theirs.ids) == 0;
    sample_free(&ours);
    tokens_free(&theirs);
    return result;
}

static int run_trial(const struct template_under_test *template, const struct chat_format *format,
                     struct trial trial, struct error *error)
{
    struct conversation conversation = make_conversation(template->arena, trial.roles, true);
    const char *text;
    int rendered = render(template, conversation, &text, error);
    if (rendered != 0)
        return rendered == JINJA_RAISED && trial.unusual ? 0 : -1;
    int same = gives(format, conversation, text, error);
    if (same == 0) {
        /* Llama 3's first template opens an assistant's turn even when it is not asked to. */
        conversation.wants_answer = true;
        same = gives(format, conversation, text, error);
    }
    if (same == 0)
        error_write(error, "it looks like %s, but lays some conversations out differently",
                    format->name);
    return same == 1 ? 0 : -1;
}

int chat_template_match(const char *source, json_t *variables, struct tokenizer *tokenizer,
                        struct arena *arena, struct chat_format *format, struct error *error)
{
    struct template_under_test template = {source, variables, arena};
    int result = guess_format(&template, tokenizer, format, error);
    for (size_t i = 0; i < COUNT_OF(TRIALS) && result == 0; i++)
        result = run_trial(&template, format, TRIALS[i], error);
    return result;
}
