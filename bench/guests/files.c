// files PATH ORDER: the seconds to write, to update and to read a new file of 64 MiB, 16 KiB at a time.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PIECE = 16 << 10, PIECES = 4096 };
static unsigned char piece[PIECE] __attribute__((aligned(4096)));
static int order[PIECES];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    int file = count == 3 ? open(arguments[1], O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
    if (file < 0) return 1;
    unsigned long long state = 88172645463325252u;
    for (int pass = 0; pass < 3; pass++) {
        for (int i = 0; i < PIECES; i++) {
            state ^= state << 13, state ^= state >> 7, state ^= state << 17;
            int other = strcmp(arguments[2], "random") ? i : state % (i + 1);
            order[i] = order[other], order[other] = i;
        }
        double start = now();
        for (int i = 0; i < PIECES; i++) {
            off_t offset = (off_t)order[i] * PIECE;
            piece[0] = order[i] + pass;
            if ((pass < 2 ? pwrite(file, piece, PIECE, offset) : pread(file, piece, PIECE, offset)) != PIECE) return 1;
            if (pass == 2 && piece[0] != (unsigned char)(order[i] + 1)) return 1;
        }
        printf("%.6f\n", now() - start);
    }
    return unlink(arguments[1]);
}
