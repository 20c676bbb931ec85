#include "trainer/data/row.h"

#include <strings.h>

#include "base/arena.h"
#include "trainer/data/json_fields.h"

/* The conversation that a row is turned into. */
struct script {
    struct buffer messages; /* of struct chat_message */
    struct arena arena;
    bool has_response;
    struct error *error;
};

static const char *type_of(const json_t *value)
{
    return !value                  ? "missing, null or NaN"
           : json_is_object(value) ? "an object"
           : json_is_array(value)  ? "a list"
           : json_is_string(value) ? "a string"
           : json_is_number(value) ? "a number"
           : json_is_null(value)   ? "null or NaN"
                                   : "true or false";
}

static void add_text(struct script *script, struct chat_message message)
{
    script->has_response |= message.role == CHAT_ASSISTANT;
    buffer_add(&script->messages, &message, sizeof message);
}

/* Text is a string, a whole number, or a list of {"type": "text", "text": ...}. */
static int append_value(struct buffer *out, const json_t *value, const char *name,
                        struct error *error)
{
    if (json_is_string(value))
        buffer_add(out, json_string_value(value), json_string_length(value));
    else if (json_is_integer(value))
        buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (!json_array_size(value))
        return error_set(error, "\"%s\" should be a string, but is %s", name, type_of(value));
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *part = json_array_get(value, i), *text = json_object_get(part, "text");
        if (!field_is(part, "type", "text") || !json_is_string(text))
            return error_set(error, "\"%s\" is a list with something other than text parts", name);
        buffer_add(out, json_string_value(text), json_string_length(text));
    }
    return 0;
}

static void add_buffer(struct script *script, struct chat_message message, struct buffer *text)
{
    message.text = arena_copy(&script->arena, buffer_text(text), text->length);
    message.length = text->length;
    add_text(script, message);
    buffer_free(text);
}

static int add_value(struct script *script, struct chat_message message, const json_t *value,
                     const char *name)
{
    struct buffer text = {0};
    int result = append_value(&text, value, name, script->error);
    add_buffer(script, message, &text);
    return result;
}

static int add_field(struct script *script, enum chat_role role, const json_t *row,
                     const char *name)
{
    return add_value(script, (struct chat_message){.role = role}, field_get(row, name), name);
}

static int parse_role(const char *name, enum chat_role *role, struct error *error)
{
    static const char *const other_names[] = {
        [CHAT_SYSTEM] = "developer", [CHAT_USER] = "human", [CHAT_ASSISTANT] = "gpt"};
    for (*role = CHAT_SYSTEM; *role <= CHAT_ASSISTANT; ++*role)
        if (!strcasecmp(name, CHAT_ROLE_NAMES[*role]) || !strcasecmp(name, other_names[*role]))
            return 0;
    return error_set(error, "its role is \"%.40s\", not system, user or assistant", name);
}

/* {"role", "content"}, or ShareGPT's {"from", "value"}. */
static int add_message(struct script *script, const json_t *entry, bool context_only)
{
    if (!json_is_object(entry))
        return error_set(script->error, "it should be an object, but is %s", type_of(entry));
    if (field_is_set(entry, "tool_calls") || field_is_set(entry, "function_call"))
        return error_set(script->error, "tool calls are not supported");
    const json_t *weight = field_get(entry, "weight");
    double factor = weight ? json_number_value(weight) : 1;
    if (weight && (!json_is_number(weight) || (factor != 0 && factor != 1)))
        return error_set(script->error, "its \"weight\" is neither 0 nor 1");
    bool share_gpt = field_get(entry, "from") && !field_get(entry, "role");
    const char *content = share_gpt ? "value" : "content";
    struct chat_message message = {.context_only = context_only || factor == 0};
    if (parse_role(field_text(entry, share_gpt ? "from" : "role"), &message.role, script->error))
        return -1;
    return add_value(script, message, field_get(entry, content), content);
}

static int add_messages(struct script *script, const json_t *row, const char *name,
                        bool context_only)
{
    const json_t *list = field_get(row, name);
    if (!json_is_array(list))
        return error_set(script->error, "\"%s\" should be a list, but is %s", name, type_of(list));
    for (size_t i = 0; i < json_array_size(list); i++)
        if (add_message(script, json_array_get(list, i), context_only) < 0)
            return error_prefix(script->error, "message %zu of \"%s\"", i + 1, name);
    return 0;
}

static bool starts_with_system(const json_t *list)
{
    const json_t *first = json_array_get(list, 0);
    return field_is(first, "role", "system") || field_is(first, "from", "system");
}

/* A row's own "system" field, unless the list that follows brings one. */
static int add_system(struct script *script, const json_t *row, const char *following)
{
    if (!field_is_set(row, "system") || starts_with_system(field_get(row, following)))
        return 0;
    return add_field(script, CHAT_SYSTEM, row, "system");
}

static int read_messages(struct script *script, const json_t *row, const char *name)
{
    if (add_system(script, row, name) < 0)
        return -1;
    return add_messages(script, row, name, false);
}

/* One side of a pair is text, or a list of messages. */
static int add_side(struct script *script, enum chat_role role, const json_t *row, const char *name)
{
    const json_t *first = json_array_get(field_get(row, name), 0);
    if (field_get(first, "role") || field_get(first, "from"))
        return add_messages(script, row, name, role == CHAT_USER);
    return add_field(script, role, row, name);
}

static int read_pair(struct script *script, const json_t *row, const char *prompt,
                     const char *response)
{
    bool system_is_taken = !strcmp(prompt, "system") || !strcmp(response, "system");
    if ((!system_is_taken && add_system(script, row, prompt) < 0) ||
        add_side(script, CHAT_USER, row, prompt) < 0)
        return -1;
    script->has_response = false;
    return add_side(script, CHAT_ASSISTANT, row, response);
}

static int add_history(struct script *script, const json_t *history)
{
    static const char complaint[] = "\"history\" should be a list of [prompt, response] pairs";
    if (value_is_truthy(history) && !json_is_array(history))
        return error_set(script->error, "%s", complaint);
    for (size_t i = 0; i < json_array_size(history); i++) {
        const json_t *pair = json_array_get(history, i);
        if (json_array_size(pair) != 2)
            return error_set(script->error, "%s", complaint);
        for (size_t side = 0; side < 2; side++) {
            struct chat_message message = {.role = side ? CHAT_ASSISTANT : CHAT_USER};
            if (add_value(script, message, json_array_get(pair, side), "history") < 0)
                return -1;
        }
    }
    return 0;
}

static int read_alpaca(struct script *script, const json_t *row)
{
    if (add_system(script, row, "instruction") < 0 ||
        add_history(script, field_get(row, "history")) < 0)
        return -1;
    struct buffer prompt = {0};
    const json_t *input = field_get(row, "input");
    int result = append_value(&prompt, field_get(row, "instruction"), "instruction", script->error);
    if (result == 0 && (json_is_number(input) || value_is_truthy(input))) {
        buffer_add_text(&prompt, prompt.length ? "\n\n" : "");
        result = append_value(&prompt, input, "input", script->error);
    }
    add_buffer(script, (struct chat_message){.role = CHAT_USER}, &prompt);
    return result < 0 ? -1 : add_field(script, CHAT_ASSISTANT, row, "output");
}

static int lacks_fields(const json_t *row, const char *complaint, const char *advice,
                        struct error *error)
{
    struct buffer names = {0};
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)row, name, value)
        buffer_printf(&names, "%s\"%.40s\"%s", names.length ? ", " : "", name,
                      json_is_null(value) ? " (null or NaN)" : "");
    error_write(error, "%s; it has %.500s%s", complaint, names.length ? names.data : "no fields",
                advice);
    buffer_free(&names);
    return -1;
}

static int read_named(struct script *script, const json_t *row,
                      const struct dataset_options *options)
{
    const char *prompt = options->prompt_field, *response = options->response_field;
    if (field_get(row, prompt) && field_get(row, response))
        return read_pair(script, row, prompt, response);
    const char *missing = field_get(row, prompt) ? response : prompt;
    return lacks_fields(row, arena_printf(&script->arena, "the row has no \"%s\"", missing), "",
                        script->error);
}

/* As long as "input_ids", if it is there at all. */
static int check_column(const json_t *row, const char *name, size_t count, struct error *error)
{
    const json_t *column = field_get(row, name);
    if (column && !json_is_array(column))
        return error_set(error, "\"%s\" should be a list, but is %s", name, type_of(column));
    if (column && json_array_size(column) != count)
        return error_set(error, "there are %zu \"input_ids\" but %zu \"%s\"", count,
                         json_array_size(column), name);
    return 0;
}

/* Positions that a mask hides are padding, and go. */
static int encode_ids(const json_t *row, int32_t vocab_size, struct sample *sample,
                      struct error *error)
{
    static const char *const columns[] = {"input_ids", "labels", "attention_mask",
                                          "completion_mask", "assistant_masks"};
    const json_t *ids = field_get(row, "input_ids"), *labels = field_get(row, "labels");
    const json_t *attended = field_get(row, "attention_mask");
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        if (check_column(row, columns[i], json_array_size(ids), error) < 0)
            return -1;
    sample_clear(sample);
    const json_t *masks[] = {field_get(row, "completion_mask"), field_get(row, "assistant_masks")};
    for (size_t i = 0; i < json_array_size(ids); i++) {
        if (attended && !value_is_truthy(json_array_get(attended, i)))
            continue;
        const json_t *id = json_array_get(ids, i), *label = labels ? json_array_get(labels, i) : id;
        if (!value_is_index(id, vocab_size))
            return error_set(error, "input_ids[%zu] is not a whole number from 0 to %d", i,
                             vocab_size - 1);
        if (!value_is_index(label, vocab_size) && json_integer_value(label) != NO_TARGET)
            return error_set(error, "labels[%zu] is not %d or a whole number from 0 to %d", i,
                             NO_TARGET, vocab_size - 1);
        bool learned = true;
        for (size_t m = 0; m < COUNT_OF(masks); m++)
            learned &= !masks[m] || value_is_truthy(json_array_get(masks[m], i));
        sample_add(sample, (int32_t)json_integer_value(id),
                   learned ? (int32_t)json_integer_value(label) : NO_TARGET);
    }
    return 0;
}

static int encode_text(const json_t *text, struct chat *chat, struct sample *sample,
                       struct error *error)
{
    if (!json_is_string(text))
        return error_set(error, "\"text\" should be a string, but is %s", type_of(text));
    sample_clear(sample);
    size_t length = json_string_length(text);
    return length ? chat_encode_text(chat, json_string_value(text), length, sample, error) : 0;
}

enum kind { NAMED, IDS, MESSAGES, CONVERSATIONS, PAIR, ALPACA, TEXT, UNKNOWN };

static const char *const KIND_NAMES[] = {
    [NAMED] = "named fields",
    [IDS] = "input_ids",
    [MESSAGES] = "messages",
    [CONVERSATIONS] = "conversations",
    [PAIR] = "prompt and completion",
    [ALPACA] = "instruction and output",
    [TEXT] = "text",
    [UNKNOWN] = "unknown",
};

/* Published sets often carry a row in two forms, so the more exact form comes first. */
static enum kind kind_of(const json_t *row, const struct dataset_options *options)
{
    if (options->prompt_field)
        return NAMED;
    for (enum kind kind = IDS; kind <= CONVERSATIONS; kind++)
        if (field_get(row, KIND_NAMES[kind]))
            return kind;
    if (field_get(row, "prompt") && field_get(row, "completion"))
        return PAIR;
    if (field_get(row, "instruction") && field_get(row, "output"))
        return ALPACA;
    return field_get(row, "text") ? TEXT : UNKNOWN;
}

static int read_script(struct script *script, enum kind kind, const json_t *row,
                       const struct dataset_options *options)
{
    switch (kind) {
    case NAMED:
        return read_named(script, row, options);
    case MESSAGES:
    case CONVERSATIONS:
        if (field_is_set(row, "tools") && !field_is(row, "tools", "[]"))
            return error_set(script->error, "\"tools\" are not supported");
        return read_messages(script, row, KIND_NAMES[kind]);
    case PAIR:
        return read_pair(script, row, "prompt", "completion");
    case ALPACA:
        return read_alpaca(script, row);
    default:
        return lacks_fields(row,
                            "the row needs \"messages\", \"prompt\" and \"completion\", "
                            "\"instruction\" and \"output\", \"text\" or \"input_ids\"",
                            ". Other fields can be named with --prompt-field and --response-field",
                            script->error);
    }
}

static int encode_conversation(enum kind kind, const json_t *row, struct chat *chat,
                               const struct dataset_options *options, struct sample *sample,
                               struct error *error)
{
    struct script script = {.error = error};
    int result = read_script(&script, kind, row, options);
    if (result == 0 && !script.has_response)
        result = error_set(error, "the conversation has no message from the assistant to learn");
    if (result == 0)
        result = chat_encode(chat, (const struct chat_message *)script.messages.data,
                             script.messages.length / sizeof(struct chat_message), sample, error);
    buffer_free(&script.messages);
    arena_free(&script.arena);
    return result;
}

static int encode_value(const json_t *row, struct chat *chat, const struct dataset_options *options,
                        struct sample *sample, const char **kind_name, struct error *error)
{
    enum kind kind = kind_of(row, options);
    *kind_name = KIND_NAMES[kind];
    if (kind == IDS)
        return encode_ids(row, options->vocab_size, sample, error);
    if (kind == TEXT)
        return encode_text(field_get(row, "text"), chat, sample, error);
    return encode_conversation(kind, row, chat, options, sample, error);
}

/* pandas' default form, its "split" and "table" forms, a dict of lists, and {"data": [...]}. */
static bool is_whole_table(json_t *row)
{
    const char *name;
    json_t *column;
    bool only_columns = true, has_column = false;
    json_object_foreach (row, name, column) {
        only_columns &= json_is_object(column) || json_is_array(column);
        has_column |= json_is_object(column) || json_is_string(json_array_get(column, 0));
    }
    return (only_columns && has_column) || json_is_array(json_object_get(row, "data"));
}

int row_encode(const struct row *row, struct chat *chat, const struct dataset_options *options,
               struct sample *sample, const char **kind_name, struct error *error)
{
    struct json_outcome outcome;
    json_t *value = row_parse(row, &outcome);
    if (!value)
        return error_set(error, "%s", outcome.error.text);
    int result = encode_value(value, chat, options, sample, kind_name, error);
    if (result < 0 && outcome.lost_string)
        error_write(error, "%s, and so reads as true: %s", outcome.error.text, error->text);
    else if (result < 0 && row->line == 1 && is_whole_table(value))
        error_write(error, "%s. If this one object is your whole table, save it " ROW_ADVICE,
                    error->text);
    json_decref(value);
    return result;
}
