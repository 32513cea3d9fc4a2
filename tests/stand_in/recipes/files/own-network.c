// Preloaded into `nft --check`, this gives it a network namespace that it has the right to configure.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void enter(void) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
        perror("cannot make a network namespace");
        exit(1);
    }
}
