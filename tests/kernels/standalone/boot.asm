; Boots a PC into one static Linux program, which follows these four sectors on the disk.
;
; The program runs as `1 1`, on one thread. Each write shows on Bochs's console as a line of "@"
; and hex, and the exit status as "#" and a digit. A fault stops the machine.

PROGRAM equ 0x400000
PROGRAM_SECTORS equ 8192
CONSOLE equ 0xE9

%macro put 2  ; port, byte
    mov dx, %1
    mov al, %2
    out dx, al
%endmacro

%macro on 2  ; system call, label
    cmp eax, %1
    je %2
%endmacro

bits 16
org 0x7C00
    xor ax, ax
    mov ds, ax
    mov es, ax
    mov ss, ax
    mov sp, 0x7C00
    mov ah, 0x42  ; Read the other three sectors.
    mov si, request
    int 0x13
    cli
    put 0x92, 2  ; A20

    mov di, 0x1000  ; Map the first gigabyte to itself.
    mov cx, 0x1800
    xor ax, ax
    rep stosw
    mov dword [0x1000], 0x2003
    mov dword [0x2000], 0x3003
    mov di, 0x3000
    mov eax, 0x83
map:
    mov [di], eax
    add eax, 0x200000
    add di, 8
    cmp di, 0x4000
    jb map

    mov eax, 0x40620  ; PAE, SSE and XSAVE
    mov cr4, eax
    mov eax, 0x1000
    mov cr3, eax
    mov ecx, 0xC0000080  ; Long mode and SYSCALL
    rdmsr
    or ax, 0x101
    wrmsr
    lgdt [descriptors]
    mov eax, 0x80000023
    mov cr0, eax
    jmp 8:start

request: dw 16, 3, 0x7E00, 0, 1, 0, 0, 0
segments: dq 0, 0x00209A0000000000, 0x0000920000000000
descriptors: dw 23, segments, 0
times 510 - ($ - $$) db 0
dw 0xAA55

bits 64
start:
    mov ax, 16
    mov ss, ax
    lidt [no_handlers]
    xor ecx, ecx  ; Turn on AVX and AVX-512.
    xor edx, edx
    mov eax, 0xE7
    xsetbv
    mov ecx, 0xC0000081  ; Where SYSCALL leads
    xor eax, eax
    mov edx, 8
    wrmsr
    inc ecx
    mov eax, system_call
    xor edx, edx
    wrmsr

    mov edi, PROGRAM
    mov ebx, 4
read_sector:
    put 0x1F2, 1
    put 0x1F3, bl
    put 0x1F4, bh
    put 0x1F5, 0
    put 0x1F6, 0xE0
    put 0x1F7, 0x20
.busy:
    in al, dx
    and al, 0x88
    cmp al, 8
    jne .busy
    mov dx, 0x1F0
    mov ecx, 256
    rep insw
    inc ebx
    cmp ebx, 4 + PROGRAM_SECTORS
    jb read_sector

    mov rsp, PROGRAM - 0x10000
    movzx eax, word [PROGRAM + 56]
    ; From the end: AT_NULL, AT_RANDOM, AT_PAGESZ, AT_PHDR, AT_PHNUM, environment, argv, argc
%macro push_all 1-*
%rep %0
    push %1
%rotate 1
%endrep
%endmacro
    push_all 0, 0, 0x7C00, 25, 4096, 6, PROGRAM + 64, 3, rax, 5, 0, 0, one, one, 2
    xor edx, edx
    jmp [PROGRAM + 24]

system_call:
    mov [program_stack], rsp
    mov rsp, 0x7000
    push_all rcx, rdx, rsi
    on 1, .write
    on 9, .mmap
    on 10, .succeed  ; mprotect
    on 11, .succeed  ; munmap
    on 12, .brk
    on 158, .set_fs
    on 202, .succeed  ; futex
    on 231, .exit
    mov rax, -38  ; ENOSYS
.return:
    pop rsi
    pop rdx
    pop rcx
    mov rsp, [program_stack]
    jmp rcx
.set_fs:
    mov ecx, 0xC0000100
    mov eax, esi
    xor edx, edx
    wrmsr
.succeed:
    xor eax, eax
    jmp .return
.brk:  ; It only grows, so that new memory is zero.
    mov rax, [heap_end]
    cmp rdi, rax
    cmova rax, rdi
    mov [heap_end], rax
    jmp .return
.mmap:
    mov rax, [maps_end]
    add rsi, 4095
    and rsi, -4096
    add [maps_end], rsi
    jmp .return
.write:
    mov rcx, rdx
    put CONSOLE, 10
    put CONSOLE, '@'
.byte:
    movzx eax, byte [rsi]
    shr eax, 4
    put CONSOLE, [digits + rax]
    lodsb
    and eax, 15
    put CONSOLE, [digits + rax]
    loop .byte
    put CONSOLE, 10
    mov rax, [rsp + 8]
    jmp .return
.exit:
    put CONSOLE, 10
    put CONSOLE, '#'
    put CONSOLE, [digits + rdi]
    put CONSOLE, 10
    ud2

digits: db "0123456789abcdef"
one: db "1", 0
no_handlers: dq 0, 0
program_stack: dq 0
heap_end: dq 0x1000000
maps_end: dq 0x8000000
times 2048 - ($ - $$) db 0
