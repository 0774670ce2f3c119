// Passes each of its arguments to one native module.
//
// Arguments stand in the policy, so every party can read what is asked.
#include <string.h>

#include "cloister.h"

// A module is refused if it so much as imports one that the policy does not list.
#ifndef CALL
#error "build with -DCALL=cloister_train, cloister_average or cloister_unseal"
#endif

int main(int count, char **requests) {
    for (int i = 1; i < count; i++) {
        int failure = CALL(requests[i], strlen(requests[i]));
        if (failure) return failure;
    }
    return 0;
}
