// predict MODEL QUERIES: prints the class of each 28x28 image of bytes, and nothing more.
#include <stdio.h>
#include <string.h>

#include "cloister.h"

enum { PIXELS = 28 * 28, CLASSES = 10 };

int main(int count, char **arguments) {
    uint32_t graph, context, len, shape[] = {1, 1, 28, 28};
    if (count != 3 || nn_load_by_name(arguments[1], strlen(arguments[1]), &graph)) return 1;
    FILE *queries = fopen(arguments[2], "rb");
    if (!queries || nn_init_execution_context(graph, &context)) return 1;

    unsigned char pixels[PIXELS];
    float levels[PIXELS], scores[CLASSES];
    nn_tensor input = {shape, 4, NN_F32, {levels, sizeof levels}};
    while (fread(pixels, PIXELS, 1, queries)) {
        for (int i = 0; i < PIXELS; i++) levels[i] = pixels[i] / 255.0f;
        if (nn_set_input(context, 0, &input) || nn_compute(context)) return 1;
        if (nn_get_output(context, 0, scores, sizeof scores, &len)) return 1;
        int best = 0;
        for (int i = 1; i < CLASSES; i++) best = scores[i] > scores[best] ? i : best;
        printf("%d\n", best);
    }
    return 0;
}
