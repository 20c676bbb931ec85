/* Has the real cuDNN compile one of our attention graphs for a GPU that is only described, and
 * prints what it said.
 *
 *     cudnn_compile DEVICE_JSON NUMBER...    the fields of attention_shape, up to the strides */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trainer/cuda/attention_graph.h"

enum { FIELDS = offsetof(struct attention_shape, strides) / sizeof(int), SPARE_COLUMNS = 64 };

static int describe(const char *json, cudnnBackendDescriptor_t *device, struct error *error)
{
    cudnnStatus_t status =
        cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, device);
    if (status == CUDNN_STATUS_SUCCESS)
        status = cudnnBackendSetAttribute(*device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                          CUDNN_TYPE_CHAR, (int64_t)strlen(json), json);
    return graph_status(status == CUDNN_STATUS_SUCCESS ? cudnnBackendFinalize(*device) : status,
                        error);
}

int main(int count, char **words)
{
    if (count != 2 + FIELDS)
        return 2;
    int fields[FIELDS];
    for (int i = 0; i < FIELDS; i++)
        fields[i] = (int)strtol(words[2 + i], NULL, 10);
    struct attention_shape shape = {0};
    memcpy(&shape, fields, sizeof fields);
    bool in_place = shape.batch == 1;
    for (int i = ARGUMENT_Q; i <= ARGUMENT_DV; i++)
        shape.strides[i] =
            (attention_is_like_keys(i) ? shape.kv_heads : shape.heads) * shape.head_size +
            (in_place ? i * SPARE_COLUMNS : 0);
    struct error error;
    struct graph_target target = {0};
    struct graph *graph = describe(words[1], &target.description, &error) < 0
                              ? NULL
                              : attention_graph(&shape, target, &error);
    puts(graph ? "compiled" : error.text);
    graph_destroy(graph);
    return 0;
}
