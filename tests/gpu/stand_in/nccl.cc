/* Non-blocking NCCL, through files in the working directory. Each rank writes its part of a
 * collective, and polling completes it once all parts are there. A rank holds a lock on its first
 * file for as long as it lives. */
#include <fcntl.h>
#include <nccl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "tests/gpu/stand_in/stand_in.h"

using Parts = std::vector<std::string>;

struct ncclComm {
    std::string folder;
    int rank, ranks;
    int turn = -1, lock = -1;
    bool finalized = false, connected = false;
    std::function<void(const Parts &)> complete = nullptr;

    ~ncclComm()
    {
        close(lock);
    }

    bool connect()
    {
        connected = connected || take_memory((size_t)setting("STAND_IN_NCCL_MIB", 0) << 20);
        return connected;
    }

    std::string path(int of_turn, int of_rank) const
    {
        return folder + "/" + std::to_string(of_turn) + "-" + std::to_string(of_rank);
    }

    ncclResult_t start(const std::string &part, std::function<void(const Parts &)> then)
    {
        REQUIRE(!complete);
        complete = std::move(then);
        std::string name = path(++turn, rank), draft = name + ".draft";
        std::ofstream(draft) << part;
        if (turn == 0)
            flock(lock = open(draft.c_str(), O_RDONLY), LOCK_EX);
        rename(draft.c_str(), name.c_str());
        return ncclInProgress;
    }

    bool has_gone(int peer) const
    {
        int file = open(path(0, peer).c_str(), O_RDONLY);
        bool is_free = file >= 0 && flock(file, LOCK_SH | LOCK_NB) == 0;
        close(file);
        return is_free;
    }

    ncclResult_t poll()
    {
        Parts parts;
        for (int peer = 0; complete && peer < ranks; peer++) {
            bool gone = has_gone(peer);
            std::ifstream file(path(turn, peer));
            if (!file)
                return gone ? ncclRemoteError : ncclInProgress;
            std::ostringstream part;
            part << file.rdbuf();
            parts.push_back(part.str());
        }
        if (complete)
            complete(parts);
        complete = nullptr;
        return ncclSuccess;
    }
};

namespace
{

ncclResult_t collective(ncclComm_t comm, const void *from, size_t bytes, void *to,
                        cudaStream_t stream,
                        const std::function<std::string(const Parts &)> &combine)
{
    std::string part(bytes, 0);
    cudaMemcpyAsync(part.data(), from, bytes, cudaMemcpyDeviceToHost, stream);
    return comm->start(part, [=](const Parts &parts) {
        for (const std::string &each : parts)
            REQUIRE(each.size() == bytes);
        std::string result = combine(parts);
        cudaMemcpyAsync(to, result.data(), result.size(), cudaMemcpyHostToDevice, stream);
    });
}

} // namespace

ncclResult_t ncclGetVersion(int *version)
{
    *version = (int)setting("STAND_IN_NCCL", NCCL_VERSION_CODE);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    *uniqueId = {"nccl-XXXXXX"};
    return mkdtemp(uniqueId->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    REQUIRE(config->blocking == 0);
    *comm = new ncclComm{commId.internal, rank, nranks};
    if (!setting("NCCL_RUNTIME_CONNECT", 1) && !(*comm)->connect())
        return ncclUnhandledCudaError;
    return (*comm)->start("", [](const Parts &) {});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    *asyncError = comm->poll();
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    REQUIRE(datatype == ncclFloat32 && op == ncclSum);
    if (setting("STAND_IN_NO_ROOM_FOR_NCCL", 0) || !comm->connect())
        return ncclUnhandledCudaError;
    return collective(comm, sendbuff, 4 * count, recvbuff, stream, [=](const Parts &parts) {
        std::string sums(4 * count, 0);
        for (const std::string &part : parts)
            for (size_t i = 0; i < count; i++)
                ((float *)sums.data())[i] += ((const float *)part.data())[i];
        return sums;
    });
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    REQUIRE(datatype == ncclUint8);
    return collective(comm, sendbuff, sendcount, recvbuff, stream, [](const Parts &parts) {
        std::string all;
        for (const std::string &part : parts)
            all += part;
        return all;
    });
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    REQUIRE(datatype == ncclUint8);
    return collective(comm, sendbuff, count, recvbuff, stream,
                      [=](const Parts &parts) { return parts.at(root); });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    REQUIRE(!comm->complete);
    comm->finalized = true;
    return ncclSuccess;
}

/* After finalizing, it would drop bytes that a peer still waits for. */
ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    REQUIRE(!comm->finalized);
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    REQUIRE(comm->finalized);
    delete comm;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    if (result == ncclUnhandledCudaError)
        return "unhandled cuda error";
    return "remote process exited or there was a network error";
}

const char *ncclGetLastError(ncclComm_t)
{
    return "";
}
