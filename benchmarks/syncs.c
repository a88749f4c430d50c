/* Preloaded into every measured process, PostgreSQL included, to count syncs and slow them down.
   All processes share two numbers in the file that BENCHMARK_SYNCS names. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct { int64_t count, delay_us; } *shared;

__attribute__((constructor)) static void attach(void) {
    int fd = open(getenv("BENCHMARK_SYNCS"), O_RDWR);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) abort();
    close(fd);
}

static int counted(long call, int fd) {
    __atomic_add_fetch(&shared->count, 1, __ATOMIC_RELAXED);
    if (shared->delay_us) usleep(shared->delay_us);
    return syscall(call, fd);
}

int fsync(int fd) { return counted(SYS_fsync, fd); }
int fdatasync(int fd) { return counted(SYS_fdatasync, fd); }
