// Does what each line of its standard input says, and prints each outcome: WASI's error, or 0.
// Paths go to WASI as they are written, relative to the root. With NATIVE it has the native modules too.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wasi/api.h>

#include "cloister.h"

enum { ROOT = 3, FOLLOW = __WASI_LOOKUPFLAGS_SYMLINK_FOLLOW };
static uint8_t buffer[1 << 20];
static __wasi_size_t len;

static int open_for(const char *path, int how, __wasi_rights_t rights, __wasi_fd_t *fd) {
    return __wasi_path_open(ROOT, FOLLOW, path, how, rights, 0, 0, fd);
}

static int load(const char *path) {
    __wasi_fd_t fd;
    __wasi_iovec_t part = {buffer, sizeof buffer};
    return open_for(path, 0, __WASI_RIGHTS_FD_READ, &fd) ?: __wasi_fd_read(fd, &part, 1, &len) ?: __wasi_fd_close(fd);
}

static int store(const char *path, const void *bytes, size_t count, long times) {
    __wasi_fd_t fd;
    __wasi_ciovec_t part = {bytes, count};
    int error = open_for(path, __WASI_OFLAGS_CREAT | __WASI_OFLAGS_TRUNC, __WASI_RIGHTS_FD_WRITE, &fd);
    if (error) return error;
    while (!error && times--) error = __wasi_fd_write(fd, &part, 1, &len);
    return __wasi_fd_close(fd) ?: error;
}

static int list(const char *path) {
    __wasi_fd_t fd;
    int error = open_for(path, __WASI_OFLAGS_DIRECTORY, __WASI_RIGHTS_FD_READDIR, &fd) ?: __wasi_fd_readdir(fd, buffer, sizeof buffer, 2, &len);
    __wasi_dirent_t entry;
    for (size_t at = 0; !error && at < len; at += sizeof entry + entry.d_namlen) {
        memcpy(&entry, buffer + at, sizeof entry);
        printf("%.*s ", (int)entry.d_namlen, buffer + at + sizeof entry);
    }
    return error;
}

// The inode number and the cookie of each entry, one call for each, as a small buffer forces.
static int numbers(const char *path) {
    __wasi_fd_t fd;
    __wasi_dirent_t entry = {0};
    int error = open_for(path, __WASI_OFLAGS_DIRECTORY, __WASI_RIGHTS_FD_READDIR, &fd);
    while (!error && !(error = __wasi_fd_readdir(fd, (uint8_t *)&entry, sizeof entry, entry.d_next, &len)) && len)
        printf("%llu:%llu ", entry.d_ino, entry.d_next);
    return error;
}

static int recurse(volatile int *depth) { return ++*depth + recurse(depth) + *depth; }

#ifdef NATIVE
// infer MODEL INPUT OUTPUT TYPE LENGTH...; with a + before it, the model goes through this memory.
static int infer(char *rest) {
    const char *model = strtok(rest, " "), *input = strtok(0, " "), *output = strtok(0, " ");
    uint32_t graph, context, shape[8];
    nn_tensor tensor = {shape, 0, atoi(strtok(0, " "))};
    for (char *word; (word = strtok(0, " "));) shape[tensor.rank++] = atoi(word);
    int error = *model == '+' ? load(model + 1) ?: nn_load(&(nn_buffer){buffer, len}, 1, NN_AUTODETECT, NN_CPU, &graph)
                              : nn_load_by_name(model, strlen(model), &graph);
    error = error ?: nn_init_execution_context(graph, &context) ?: load(input);
    tensor.data = (nn_buffer){buffer, len};
    error = error ?: nn_set_input(context, 0, &tensor) ?: nn_compute(context) ?: nn_compute(context);
    return error ?: nn_get_output(context, 0, buffer, sizeof buffer, (uint32_t *)&len) ?: store(output, buffer, len, 1);
}
#endif

static int obey(const char *verb, char *rest) {
#define IS(name) (!strcmp(verb, name))
#ifdef NATIVE
    if IS("train") return cloister_train(rest, strlen(rest));
    if IS("average") return cloister_average(rest, strlen(rest));
    if IS("unseal") return cloister_unseal(rest, strlen(rest));
    if IS("infer") return infer(rest);
#endif
    const char *first = strtok(rest, " "), *second = strtok(0, " ");
    __wasi_filestat_t status;
    __wasi_timestamp_t time;
    __wasi_fd_t fd;
    int error = 0;
    if IS("read") return load(first) ?: !printf("%.*s ", (int)len, buffer);
    if IS("write") return store(first, second, strlen(second), 1);
    if IS("fill") return store(first, buffer, 4096, -1);
    if IS("list") return list(first);
    if IS("stat") return __wasi_path_filestat_get(ROOT, FOLLOW, first, &status);
    if IS("inode") return __wasi_path_filestat_get(ROOT, FOLLOW, first, &status) ?: !printf("%llu ", status.ino);
    if IS("numbers") return numbers(first);
    if IS("touch") return __wasi_path_filestat_set_times(ROOT, FOLLOW, first, 1, 1, __WASI_FSTFLAGS_MTIM);
    if IS("cut") return open_for(first, 0, __WASI_RIGHTS_FD_FILESTAT_SET_SIZE, &fd) ?: __wasi_fd_filestat_set_size(fd, atoll(second));
    if IS("symlink") return __wasi_path_symlink(first, ROOT, second);
    if IS("link") return __wasi_path_link(ROOT, FOLLOW, first, ROOT, second);
    if IS("rename") return __wasi_path_rename(ROOT, first, ROOT, second);
    if IS("unlink") return __wasi_path_unlink_file(ROOT, first);
    if IS("mkdir") return __wasi_path_create_directory(ROOT, first);
    if IS("rmdir") return __wasi_path_remove_directory(ROOT, first);
    if IS("accept") return __wasi_sock_accept(atoi(first), 0, &fd);
    if IS("stray") return __wasi_fd_write(1, &(__wasi_ciovec_t){(uint8_t *)-8, 16}, 1, &len);
    if IS("clock") return __wasi_clock_time_get(0, 0, &time) ?: !printf("%llu ", time);
    if IS("sleep") {
        __wasi_subscription_t wish = {.u.u.clock = {1, atoll(first) * 1000000}};
        return __wasi_poll_oneoff(&wish, &(__wasi_event_t){}, 1, &len);
    }
    if IS("crowd") {
        char name[64];
        for (int i = 0; !error; i++) sprintf(name, "%s%d", first, i), error = store(name, "", 0, 0);
        return error;
    }
    if IS("hog") for (;;) __builtin_wasm_memory_grow(0, 16) == (size_t)-1 ? abort() : (void)0;
    if IS("spin") for (;;) __asm__ volatile("");
    if IS("recurse") return recurse(&error);
    if IS("trap") abort();
    if IS("exit") exit(atoi(first));
    return -1;
}

int main(void) {
    static char line[8192];
    setvbuf(stdout, 0, _IOLBF, 0);
    while (fgets(line, sizeof line, stdin)) {
        char *verb = strtok(line, " \n");
        printf("%d\n", obey(verb, strtok(0, "\n") ?: (char[]){0}));
    }
    return 0;
}
