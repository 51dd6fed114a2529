# Written by collage bundle. `make example` builds the example and runs it.
# For another kind of CPU: make example CC=aarch64-linux-gnu-gcc RUN="qemu-aarch64 -L /usr/aarch64-linux-gnu"
export PATH ?= /usr/local/bin:/usr/bin:/bin
CFLAGS ?= -O2 -Wall

.PHONY: example
example:
	$(CC) $(CFLAGS) example.c -o example -L. -lMODEL -lm -Wl,-rpath,'$$ORIGIN'
	$(RUN) ./example
