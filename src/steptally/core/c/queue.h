/* The part of queue.c that is inline, so that most rows reach the queue without a call. */
#include "core.h"

#include <stdatomic.h>

enum { WORD_ACCEPTED = 0, WORD_RELEASED = 8, WORD_HOLDERS = 16 };

static inline _Atomic uint64_t *word(const Queue *queue, size_t index)
{
    return (_Atomic uint64_t *)queue->area.buf + index;
}

static inline uint64_t released(const Queue *queue)
{
    return atomic_load_explicit(word(queue, WORD_RELEASED), memory_order_acquire);
}

static inline void queue_publish(Queue *queue, uint64_t rows)
{
    queue->rows += rows;
    queue->position = queue->written_to;
    if (queue->area.buf)
        atomic_store_explicit(word(queue, WORD_ACCEPTED), queue->position, memory_order_release);
}

typedef struct __attribute__((packed, may_alias)) {
    Head head;
} UnalignedHead;

/* As `queue_append_row`, at once for a row that fits both the block and the cap. The head stays in
 * registers as long as no call gets its address. Else GCC copies it with `rep movs`, and a short
 * row costs a third more. */
__attribute__((always_inline)) static inline bool
queue_append_quickly(Queue *queue, const Head *head, const Body *body)
{
    char *at = queue->cursor;
    if (!body->gaps.size && queue->area.buf &&
        head->size <= (uintptr_t)queue->block_end - (uintptr_t)at &&
        queue->position - released(queue) + head->size <= (size_t)queue->max_bytes) {
        queue->cursor += head->size;
        queue->written_to += head->size;
        claim_ahead(at, head->size);
        ((UnalignedHead *)at)->head = *head;
        copy_bytes(at + sizeof *head, body->bytes.data, head->map_size);
        queue_publish(queue, 1);
        return true;
    }
    Head copy = *head;
    return queue_append_row(queue, &copy, body);
}
