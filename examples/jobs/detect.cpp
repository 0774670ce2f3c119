// detect REQUEST CLIP MODEL WIDTH HEIGHT CLASSES HEADS
//
// Unseals an H.264 clip by REQUEST, decodes CLIP with OpenH264, and runs a YOLO model on each frame.
// It prints a line of JSON for each frame, and on standard error the seconds of each stage.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cloister.h"
#include "codec_api.h"

constexpr float LEAST_PROBABILITY = 0.25f, MOST_OVERLAP = 0.45f;
constexpr uint32_t OUTPUT_BYTES = 16 << 20;
constexpr int MOST_CANDIDATES = 4096;

struct Box {
    int kind;
    float probability, left, top, right, bottom;
};

struct Picture {
    const uint8_t *planes[3];
    int strides[2], width, height;
};

enum Stage { UNSEALING, LOADING, DECODING, SCALING, INFERENCE, BOXES, STAGES };
static const char *const STAGE_NAMES[STAGES] = {"unsealing", "loading", "decoding", "scaling", "inference", "boxes"};
static double seconds[STAGES];

// Gives the time since the last call to `stage`.
static void lap(Stage stage) {
    static double last;
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + time.tv_nsec * 1e-9;
    seconds[stage] += now - last;
    last = now;
}

static void require(bool holds, const char *problem) {
    if (holds) return;
    fprintf(stderr, "%s\n", problem);
    exit(1);
}

static float clamp(float value, float most) { return __builtin_fminf(__builtin_fmaxf(value, 0), most); }

// Between the four nearest pixels, as Darknet's models expect, and from limited-range YUV to RGB.
static void scale(const Picture &picture, int width, int height, float *out) {
    // As players do with a stream that does not say: BT.709 for HD, and BT.601 below it.
    const bool is_hd = picture.height >= 720;
    const float red = is_hd ? 0.2126f : 0.299f, blue = is_hd ? 0.0722f : 0.114f;
    for (int row = 0; row < height; row++) {
        float y = clamp((row + 0.5f) * picture.height / height - 0.5f, picture.height - 1.001f);
        for (int column = 0; column < width; column++) {
            float x = clamp((column + 0.5f) * picture.width / width - 0.5f, picture.width - 1.001f);
            float sums[3] = {};
            for (int corner = 0; corner < 4; corner++) {
                int across = (int)x + corner % 2, down = (int)y + corner / 2;
                float share = (1 - __builtin_fabsf(x - across)) * (1 - __builtin_fabsf(y - down));
                int chroma = down / 2 * picture.strides[1] + across / 2;
                sums[0] += share * picture.planes[0][down * picture.strides[0] + across];
                sums[1] += share * picture.planes[1][chroma];
                sums[2] += share * picture.planes[2][chroma];
            }
            float luma = (sums[0] - 16) / 219;
            float r = luma + (sums[2] - 128) / 112 * (1 - red), b = luma + (sums[1] - 128) / 112 * (1 - blue);
            float colour[3] = {r, (luma - red * r - blue * b) / (1 - red - blue), b};
            for (int plane = 0; plane < 3; plane++) out[(plane * height + row) * width + column] = clamp(colour[plane], 1);
        }
    }
}

static float overlap(const Box &a, const Box &b) {
    float width = __builtin_fminf(a.right, b.right) - __builtin_fmaxf(a.left, b.left);
    float height = __builtin_fminf(a.bottom, b.bottom) - __builtin_fmaxf(a.top, b.top);
    float shared = width > 0 && height > 0 ? width * height : 0;
    return shared / ((a.right - a.left) * (a.bottom - a.top) + (b.right - b.left) * (b.bottom - b.top) - shared);
}

// Best first, without those that a better one of their class hides.
static void print(int frame, Box *boxes, int count, const Picture &picture) {
    qsort(boxes, count, sizeof(Box), [](const void *a, const void *b) {
        float first = ((const Box *)a)->probability, second = ((const Box *)b)->probability;
        return (first < second) - (first > second);
    });
    printf("{\"frame\": %d, \"boxes\": [", frame);
    for (int next = 0, kept = 0; next < count; next++) {
        Box box = boxes[next];
        bool is_hidden = false;
        for (int i = 0; i < kept; i++) is_hidden |= boxes[i].kind == box.kind && overlap(boxes[i], box) > MOST_OVERLAP;
        if (is_hidden) continue;
        printf("%s{\"index\": %d, \"probability\": %.4f, \"left\": %.1f, \"top\": %.1f, \"right\": %.1f, \"bottom\": %.1f}",
               kept ? ", " : "", box.kind, box.probability, clamp(box.left, 1) * picture.width, clamp(box.top, 1) * picture.height,
               clamp(box.right, 1) * picture.width, clamp(box.bottom, 1) * picture.height);
        boxes[kept++] = box;
    }
    printf("]}\n");
}

class Detector {
    uint32_t context, shape[4];
    int classes, frames = 0;
    float *input, *output;

  public:
    Detector(const char *model, uint32_t width, uint32_t height, int classes) : shape{1, 3, height, width}, classes(classes) {
        uint32_t graph;
        require(!nn_load_by_name(model, strlen(model), &graph) && !nn_init_execution_context(graph, &context), "no model");
        input = (float *)malloc(3 * width * height * sizeof(float)), output = (float *)malloc(OUTPUT_BYTES);
        require(input && output, "no memory for the model's tensors");
    }

    bool has_seen_any() const { return frames > 0; }

    void see(const SBufferInfo &decoded, int heads) {
        if (decoded.iBufferStatus != 1) return;
        const SSysMEMBuffer &form = decoded.UsrData.sSystemBuffer;
        Picture picture = {{decoded.pDst[0], decoded.pDst[1], decoded.pDst[2]}, {form.iStride[0], form.iStride[1]}, form.iWidth, form.iHeight};
        lap(DECODING);
        scale(picture, shape[3], shape[2], input);
        lap(SCALING);
        nn_tensor tensor = {shape, 4, NN_F32, {input, (uint32_t)(3 * shape[2] * shape[3] * sizeof(float))}};
        require(!nn_set_input(context, 0, &tensor) && !nn_compute(context), "the model has failed");
        lap(INFERENCE);

        static Box boxes[MOST_CANDIDATES];
        int count = 0;
        for (uint32_t head = 0, len; head < (uint32_t)heads; head++) {
            require(!nn_get_output(context, head, output, OUTPUT_BYTES, &len), "the model has fewer heads");
            // A row has a centre, a size, the chance of an object, and that of each class.
            for (float *row = output; row + 5 + classes <= output + len / sizeof(float); row += 5 + classes) {
                for (int kind = 0; row[4] > LEAST_PROBABILITY && kind < classes && count < MOST_CANDIDATES; kind++) {
                    if (row[5 + kind] <= LEAST_PROBABILITY) continue;
                    boxes[count++] = {kind, row[5 + kind], row[0] - row[2] / 2, row[1] - row[3] / 2, row[0] + row[2] / 2, row[1] + row[3] / 2};
                }
            }
        }
        print(frames++, boxes, count, picture);
        lap(BOXES);
    }
};

// Where the next unit starts, from `at` on.
static long next_unit(const uint8_t *bytes, long at, long len) {
    const void *found = at < len ? memmem(bytes + at, len - at, "\0\0\1", 3) : nullptr;
    if (!found) return len;
    at = (const uint8_t *)found - bytes;
    return at > 0 && bytes[at - 1] == 0 ? at - 1 : at;
}

int main(int count, char **arguments) {
    require(count == 8, "usage: detect REQUEST CLIP MODEL WIDTH HEIGHT CLASSES HEADS");
    lap(UNSEALING);
    seconds[UNSEALING] = 0;
    require(!cloister_unseal(arguments[1], strlen(arguments[1])), "the clip cannot be opened");
    FILE *file = fopen(arguments[2], "rb");
    require(file && !fseek(file, 0, SEEK_END), "there is no clip");
    long len = ftell(file);
    uint8_t *clip = (uint8_t *)malloc(len);
    rewind(file);
    require(clip && fread(clip, len, 1, file), "the clip is empty, or too large");
    lap(UNSEALING);
    Detector detector(arguments[3], atoi(arguments[4]), atoi(arguments[5]), atoi(arguments[6]));
    const int heads = atoi(arguments[7]);
    lap(LOADING);

    ISVCDecoder *decoder;
    SDecodingParam settings = {};
    require(!WelsCreateDecoder(&decoder) && !decoder->Initialize(&settings), "no decoder");
    uint8_t *planes[3];
    for (long start = next_unit(clip, 0, len), end; start < len; start = end) {
        end = next_unit(clip, start + 4, len);
        SBufferInfo decoded = {};
        DECODING_STATE state = decoder->DecodeFrame2(clip + start, end - start, planes, &decoded);
        require(state == dsErrorFree, "the clip is damaged, or uses a part of H.264 that OpenH264 lacks");
        detector.see(decoded, heads);
    }
    int waiting = 1;
    decoder->SetOption(DECODER_OPTION_END_OF_STREAM, &waiting);
    SBufferInfo last = {};
    decoder->DecodeFrame2(nullptr, 0, planes, &last);
    detector.see(last, heads);
    for (decoder->GetOption(DECODER_OPTION_NUM_OF_FRAMES_REMAINING_IN_BUFFER, &waiting); waiting > 0; waiting--) {
        SBufferInfo decoded = {};
        decoder->FlushFrame(planes, &decoded);
        detector.see(decoded, heads);
    }
    require(detector.has_seen_any(), "the clip has no frame of H.264 in the form of Annex B");
    for (int stage = 0; stage < STAGES; stage++) fprintf(stderr, "%s %.3f\n", STAGE_NAMES[stage], seconds[stage]);
    return 0;
}

// OpenH264 names these for its threads, which it does not start. It needs nothing else of C++'s library.
extern "C" {
int sem_init(void *, int, unsigned) { return -1; }
int sem_destroy(void *) { return -1; }
int sem_post(void *) { return -1; }
int sem_wait(void *) { return -1; }
int sem_timedwait(void *, const void *) { return -1; }
void __cxa_pure_virtual() { abort(); }
}
void *operator new(size_t len) { return malloc(len); }
void *operator new[](size_t len) { return malloc(len); }
void operator delete(void *block) noexcept { free(block); }
void operator delete[](void *block) noexcept { free(block); }
void operator delete(void *block, size_t) noexcept { free(block); }
