// Numbered functions that can stand for any other, whatever its parameters. Each asks `collage_route`
// where to go, and jumps there with the arguments and the return address as they came.
#pragma once

#define COLLAGE_STUBS 8192
#define COLLAGE_TEXT(number) #number
#define COLLAGE_REPEAT(count) ".rept " COLLAGE_TEXT(count) "\n"

namespace collage::bridge {
constexpr int kStubBytes = 16;
constexpr int kDlsym = 65535;  // `dlsym` is one too, since what RTLD_NEXT finds depends on the return address
}  // namespace collage::bridge

extern "C" {
[[gnu::visibility("hidden")]] extern char collage_stubs[];
[[gnu::visibility("hidden"), gnu::used]] void* collage_route(void* first, const char* second, int stub);
}

#if defined(__x86_64__)
#define COLLAGE_STUB "endbr64\n movl $collage_number, %r11d\n jmp collage_jump\n"
asm(R"(
  .pushsection .text
  .balign 16
collage_jump:
  .irp name, rdi, rsi, rdx, rcx, r8, r9, rax
  pushq %\name
  .endr
  subq $128, %rsp
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups %xmm\n, 16 * \n(%rsp)
  .endr
  movl %r11d, %edx
  call collage_route
  movq %rax, %r11
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups 16 * \n(%rsp), %xmm\n
  .endr
  addq $128, %rsp
  .irp name, rax, r9, r8, rcx, rdx, rsi, rdi
  popq %\name
  .endr
  jmp *%r11
  .popsection
)");
#else
#define COLLAGE_STUB "hint 34\n mov w9, collage_number\n b collage_jump\n"
asm(R"(
  .pushsection .text
  .balign 16
collage_jump:
  sub sp, sp, 208
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  str x\n, [sp, 8 * \n]
  str q\n, [sp, 80 + 16 * \n]
  .endr
  stp x8, x30, [sp, 64]
  mov w2, w9
  bl collage_route
  mov x16, x0
  ldp x8, x30, [sp, 64]
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  ldr x\n, [sp, 8 * \n]
  ldr q\n, [sp, 80 + 16 * \n]
  .endr
  add sp, sp, 208
  br x16
  .popsection
)");
#endif

asm(".pushsection .text\n .balign 16\n"
    ".globl dlsym\n .type dlsym, %function\n .set collage_number, 65535\n dlsym:\n" COLLAGE_STUB
    ".balign 16\n .set collage_number, 0\n collage_stubs:\n" COLLAGE_REPEAT(COLLAGE_STUBS) COLLAGE_STUB
    ".balign 16\n .set collage_number, collage_number + 1\n .endr\n .popsection\n");
