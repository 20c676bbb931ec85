/* Gloo's waits cannot be interrupted. So each collective runs in a thread of its own, on memory
 * that the thread keeps alive, and a rank that must stop leaves the thread behind. */
#include "trainer/cpu/gloo_comm.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <filesystem>
#include <future>
#include <map>
#include <thread>

struct comm {
    std::shared_ptr<gloo::Context> context;
    std::shared_ptr<std::vector<char>> staging;
    const volatile int *stop;
};

namespace
{

constexpr std::chrono::minutes connect_timeout(5);
constexpr std::chrono::hours no_timeout(24 * 365 * 10);
constexpr std::chrono::milliseconds stop_poll(20);
constexpr size_t piece_bytes = 1 << 20;

class Store : public gloo::rendezvous::Store
{
  public:
    explicit Store(const comm_setup &with) : setup(with)
    {
    }

    void set(const std::string &key, const std::vector<char> &value) override
    {
        error why;
        if (setup.set(setup.store, key.c_str(), value.data(), value.size(), &why) < 0)
            throw std::runtime_error(why.text);
    }

    std::vector<char> get(const std::string &key) override
    {
        error why;
        buffer value = {};
        int result = setup.get(setup.store, key.c_str(), &value, &why);
        std::vector<char> bytes(value.data, value.data + value.length);
        buffer_free(&value);
        if (result < 0)
            throw std::runtime_error(why.text);
        return bytes;
    }

    using gloo::rendezvous::Store::wait;
    void wait(const std::vector<std::string> &keys) override
    {
        for (const std::string &key : keys)
            get(key);
    }

  private:
    const comm_setup &setup;
};

/* As in PyTorch: the first interface in GLOO_SOCKET_IFNAME, else the host name's address, else
 * loopback. */
std::shared_ptr<gloo::transport::Device> open_network()
{
    gloo::transport::tcp::attr where;
    const char *interfaces = getenv("GLOO_SOCKET_IFNAME");
    if (interfaces && *interfaces) {
        where.iface.assign(interfaces, strcspn(interfaces, ","));
        return gloo::transport::tcp::CreateDevice(where);
    }
    try {
        return gloo::transport::tcp::CreateDevice(where);
    } catch (const std::exception &) {
        return gloo::transport::tcp::CreateDevice("127.0.0.1");
    }
}

/* Descriptors by their sockets' names, which unlike their numbers are not used again. */
using Sockets = std::map<std::string, int>;

Sockets open_sockets()
{
    Sockets found;
    std::error_code ignored;
    for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
        std::string name = std::filesystem::read_symlink(entry, ignored);
        if (name.rfind("socket:", 0) == 0)
            found[name] = std::stoi(entry.path().filename());
    }
    return found;
}

/* A rank that only waits sends nothing, so it would never learn that its peer's machine is gone.
 * The kernel of a peer that is merely slow answers these probes. They give up after a quarter of an
 * hour, as TCP does on data that is not acknowledged. Gloo does not tell its sockets, so they are
 * taken to be those that are new. */
void probe_when_idle(const Sockets &earlier)
{
    const int on = 1, pause_seconds = 30, probes = 30;
    for (const auto &[name, fd] : open_sockets()) {
        if (earlier.count(name))
            continue;
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &pause_seconds, sizeof pause_seconds);
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &pause_seconds, sizeof pause_seconds);
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    }
}

comm *connect_ranks(device *, const comm_setup *setup, error *why)
{
    const char *cause = "no usable interface (see GLOO_SOCKET_IFNAME)";
    try {
        auto context = std::make_shared<gloo::rendezvous::Context>(setup->rank, setup->ranks);
        auto network = open_network();
        cause = "lost a peer, or cannot reach it";
        Store store(*setup);
        Sockets earlier = open_sockets();
        context->setTimeout(connect_timeout);
        context->connectFullMesh(store, network);
        context->setTimeout(no_timeout);
        probe_when_idle(earlier);
        return new comm{context, std::make_shared<std::vector<char>>(), setup->stop};
    } catch (const std::exception &failure) {
        error_write(why, "%s: Gloo: %s", cause, failure.what());
        return nullptr;
    }
}

void destroy(comm *self)
{
    delete self;
}

/* Runs `collective` on `bytes` of staging, with `mine` at `offset`, and copies all of it out. */
template <typename Collective>
int staged(comm *self, const void *mine, size_t offset, size_t length, void *out, size_t bytes,
           error *why, Collective collective)
{
    try {
        if (self->staging->size() < bytes)
            self->staging->resize(bytes);
        memcpy(self->staging->data() + offset, mine, length);
        std::packaged_task<void()> task(
            [collective, held = *self] { collective(held.context, held.staging->data()); });
        std::future<void> done = task.get_future();
        std::thread thread(std::move(task));
        while (done.wait_for(stop_poll) != std::future_status::ready) {
            if (*self->stop) {
                thread.detach();
                return error_set(why, "stopped");
            }
        }
        thread.join();
        done.get();
        memcpy(out, self->staging->data(), bytes);
        return 0;
    } catch (const std::exception &failure) {
        return error_set(why, "Gloo: %s", failure.what());
    }
}

int sum(comm *self, float *values, size_t count, error *why)
{
    size_t bytes = count * sizeof(float);
    return staged(self, values, 0, bytes, values, bytes, why, [=](auto &context, char *staging) {
        void (*add)(void *, const void *, const void *, size_t) = gloo::sum<float>;
        gloo::AllreduceOptions options(context);
        options.setOutput(reinterpret_cast<float *>(staging), count);
        options.setReduceFunction(add);
        gloo::allreduce(options);
    });
}

int gather(comm *self, const void *mine, size_t bytes, void *all, error *why)
{
    size_t total = bytes * self->context->size, offset = bytes * self->context->rank;
    return staged(self, mine, offset, bytes, all, total, why, [=](auto &context, char *staging) {
        gloo::AllgatherOptions options(context);
        options.setOutput(staging, total);
        gloo::allgather(options);
    });
}

int broadcast_piece(comm *self, void *host, size_t bytes, int root, error *why)
{
    return staged(self, host, 0, bytes, host, bytes, why, [=](auto &context, char *staging) {
        gloo::BroadcastOptions options(context);
        options.setOutput(staging, bytes);
        options.setRoot(root);
        gloo::broadcast(options);
    });
}

/* In pieces, since the staging never shrinks, and the memory plan has room only for a gradient. */
int broadcast(comm *self, void *host, size_t bytes, int root, error *why)
{
    for (size_t done = 0; done < bytes; done += piece_bytes)
        if (broadcast_piece(self, static_cast<char *>(host) + done,
                            std::min(piece_bytes, bytes - done), root, why) < 0)
            return -1;
    return 0;
}

} // namespace

const comm_ops gloo_comm = {connect_ranks, destroy, sum, gather, broadcast};
