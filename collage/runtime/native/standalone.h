// Comes first in each library, and gives it the little that it would need from libstdc++. That may be
// older where the library runs, and a preloaded library would force the system's on every program.
#pragma once

#include <cstddef>

#ifdef __GLIBCXX__
#undef _GLIBCXX_EXTERN_TEMPLATE  // so that strings are compiled here
#define _GLIBCXX_EXTERN_TEMPLATE 0

#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <new>

// Nothing catches an exception here, so libstdc++'s own would end the process too.
[[noreturn]] static void collage_abort(const char* why) { std::fprintf(stderr, "collage: %s\n", why), std::abort(); }

#define COLLAGE_FATAL(function, name, why) \
  extern "C" void function() asm(name);    \
  void function() { collage_abort(why); }  \
  asm(".hidden " name);

COLLAGE_FATAL(collage_bad_alloc, "_ZSt17__throw_bad_allocv", "out of memory")
COLLAGE_FATAL(collage_bad_array, "_ZSt28__throw_bad_array_new_lengthv", "an array is too long")
COLLAGE_FATAL(collage_bad_length, "_ZSt20__throw_length_errorPKc", "a container is too long")
COLLAGE_FATAL(collage_bad_logic, "_ZSt19__throw_logic_errorPKc", "a string is null")
COLLAGE_FATAL(collage_bad_position, "_ZSt24__throw_out_of_range_fmtPKcz", "a position is out of range")
COLLAGE_FATAL(collage_bad_method, "__cxa_pure_virtual", "a method is missing")

#ifndef __SANITIZE_ADDRESS__  // which has its own, and checks them
void* operator new(std::size_t bytes) {
  void* block = std::malloc(bytes ? bytes : 1);
  return block ? block : (collage_abort("out of memory"), nullptr);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t) noexcept { std::free(block); }
asm(".hidden _Znwm, _ZdlPv, _ZdlPvm");
#endif

// For a function's static variable. The first byte says that it is made, and the second that it is being made.
extern "C" int collage_guard_acquire(char* guard) asm("__cxa_guard_acquire");
int collage_guard_acquire(char* guard) {
  while (!__atomic_load_n(guard, __ATOMIC_ACQUIRE)) {
    if (!__atomic_exchange_n(guard + 1, 1, __ATOMIC_ACQUIRE)) return 1;
    sched_yield();
  }
  return 0;
}
extern "C" void collage_guard_release(char* guard) asm("__cxa_guard_release");
void collage_guard_release(char* guard) { __atomic_store_n(guard, 1, __ATOMIC_RELEASE); }

extern "C" int __cxa_thread_atexit_impl(void (*)(void*), void*, void*);
extern "C" int collage_thread_atexit(void (*end)(void*), void* object, void* library) asm("__cxa_thread_atexit");
int collage_thread_atexit(void (*end)(void*), void* object, void* library) { return __cxa_thread_atexit_impl(end, object, library); }
asm(".hidden __cxa_guard_acquire, __cxa_guard_release, __cxa_thread_atexit");
#endif
