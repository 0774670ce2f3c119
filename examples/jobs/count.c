// Prints the number of words on its standard input.
#include <stdio.h>

int main(void) {
    long words = 0;
    while (scanf("%*s") != EOF) words++;
    printf("%ld\n", words);
    return 0;
}
