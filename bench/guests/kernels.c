// kernels NAME: one piece of pure computing. It prints a checksum, so that builds can be compared.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t state = 88172645463325252u;

static uint64_t draw(void) { return state ^= state << 13, state ^= state >> 7, state ^= state << 17; }

static float *noise(int len, float scale) {
    float *values = malloc(len * sizeof(float));
    for (int i = 0; i < len; i++) values[i] = ((int)(draw() % 2001) - 1000) / 1000.0f * scale;
    return values;
}

static double sum(const float *values, int len) {
    double total = 0;
    for (int i = 0; i < len; i++) total += values[i];
    return total;
}

// c += a b, where a's element (i, k) is at i * down + k * across.
static void multiply(int rows, int depth, int columns, const float *a, int down, int across, const float *restrict b, float *restrict c) {
    for (int i = 0; i < rows; i++)
        for (int k = 0; k < depth; k++)
            for (int j = 0; j < columns; j++) c[i * columns + j] += a[i * down + k * across] * b[k * columns + j];
}

static double product(void) {
    enum { N = 500 };
    float *a = noise(N * N, 1), *b = noise(N * N, 1), *c = noise(N * N, 0);
    for (int round = 0; round < 16; round++) multiply(N, N, N, a, N, 1, b, c);
    return sum(c, N * N);
}

static double stencil(void) {
    enum { N = 400 };
    float *now = noise(N * N, 1), *next = noise(N * N, 0);
    for (int step = 0; step < 4000; step++) {
        for (int i = N; i < N * N - N; i++) next[i] = 0.2f * (now[i] + now[i - 1] + now[i + 1] + now[i - N] + now[i + N]);
        float *spent = now;
        now = next, next = spent;
    }
    return sum(now, N * N);
}

static double paths(void) {
    enum { N = 500 };
    static int distance[N][N];
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < N * N; i++) distance[i / N][i % N] = 1 + draw() % 999;
        for (int k = 0; k < N; k++)
            for (int i = 0; i < N; i++)
                for (int j = 0; j < N; j++) {
                    int through = distance[i][k] + distance[k][j];
                    distance[i][j] = through < distance[i][j] ? through : distance[i][j];
                }
    }
    return distance[1][N - 1];
}

static void merge_sort(uint32_t *keys, uint32_t *spare, int len) {
    if (len < 2) return;
    int half = len / 2;
    merge_sort(keys, spare, half), merge_sort(keys + half, spare, len - half);
    for (int i = 0, a = 0, b = half; i < len; i++) spare[i] = b == len || (a < half && keys[a] <= keys[b]) ? keys[a++] : keys[b++];
    memcpy(keys, spare, len * sizeof *keys);
}

static double sorting(void) {
    enum { N = 2 << 20 };
    static uint32_t keys[N], spare[N];
    for (int i = 0; i < N; i++) keys[i] = draw();
    merge_sort(keys, spare, N);
    return keys[N / 2];
}

// 784 inputs, 64 rectifiers and 16 outputs, by gradient descent on the squared error.
static double training(void) {
    enum { BATCH = 32, IN = 784, HIDDEN = 64, OUT = 16 };
    float *x = noise(BATCH * IN, 1), *wanted = noise(BATCH * OUT, 1), *first = noise(IN * HIDDEN, 0.05f), *second = noise(HIDDEN * OUT, 0.1f);
    double loss = 0;
    for (int step = 0; step < 600; step++) {
        float hidden[BATCH * HIDDEN] = {}, y[BATCH * OUT] = {}, back[BATCH * HIDDEN] = {};
        multiply(BATCH, IN, HIDDEN, x, IN, 1, first, hidden);
        for (int i = 0; i < BATCH * HIDDEN; i++) hidden[i] = hidden[i] > 0 ? hidden[i] : 0;
        multiply(BATCH, HIDDEN, OUT, hidden, HIDDEN, 1, second, y);
        for (int i = 0; i < BATCH * OUT; i++) y[i] = wanted[i] - y[i], loss += y[i] * y[i], y[i] *= 0.0001f;
        for (int i = 0; i < BATCH * HIDDEN; i++)
            for (int j = 0; j < OUT && hidden[i] > 0; j++) back[i] += y[i / HIDDEN * OUT + j] * second[i % HIDDEN * OUT + j];
        multiply(HIDDEN, BATCH, OUT, hidden, 1, HIDDEN, y, second);
        multiply(IN, BATCH, HIDDEN, x, 1, IN, back, first);
    }
    return loss;
}

// The product of the two square matrices in a file.
static int given(int n, const char *path) {
    float *both = noise(2 * n * n, 0), *c = noise(n * n, 0);
    FILE *file = fopen(path, "rb");
    if (!file || !fread(both, 2 * n * n * sizeof(float), 1, file)) return 1;
    multiply(n, n, n, both, n, 1, both + n * n, c);
    return !fwrite(c, n * n * sizeof(float), 1, stdout);
}

int main(int count, char **arguments) {
    if (count == 3) return given(atoi(arguments[1]), arguments[2]);
#define OFFER(name) if (count == 2 && !strcmp(arguments[1], #name)) return !printf("%.6g\n", name());
    OFFER(product) OFFER(stencil) OFFER(paths) OFFER(sorting) OFFER(training)
    return 2;
}
