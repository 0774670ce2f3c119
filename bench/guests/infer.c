// infer MODEL COUNT LENGTH...: the seconds of COUNT inferences after a first, with their copies in and out.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cloister.h"

int main(int count, char **arguments) {
    static float output[1 << 18];
    uint32_t graph, context, len = 1, shape[8];
    for (int i = 3; i < count; i++) len *= shape[i - 3] = atoi(arguments[i]);
    float *input = malloc(len * sizeof(float));
    for (uint32_t i = 0; i < len; i++) input[i] = 0.5f;
    nn_tensor tensor = {shape, count - 3, NN_F32, {input, len * sizeof(float)}};
    if (nn_load_by_name(arguments[1], strlen(arguments[1]), &graph) || nn_init_execution_context(graph, &context)) return 1;
    struct timespec start, end;
    for (int i = 0; i <= atoi(arguments[2]); i++) {
        if (i == 1) clock_gettime(CLOCK_MONOTONIC, &start);
        if (nn_set_input(context, 0, &tensor) || nn_compute(context) || nn_get_output(context, 0, output, sizeof output, &len)) return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.6f\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9);
    return 0;
}
