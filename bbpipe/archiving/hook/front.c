/*
 * bbpipe-wal: hands its arguments to a worker, and passes on what that says. worker.py has the protocol.
 *
 * A worker serves one user's calls for one data directory. Its name leaves out all that a wrapper may change from call
 * to call, so that workers cannot pile up.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define WORKER_SUFFIX "-worker"
enum { EXIT_FAILED = 1, EXIT_STOP_RECOVERY = 200, NO_ANSWER = -1 };
enum { MESSAGE_BYTES = 1 << 16, LISTENER_FD = 3, MOST_TRIES = 20 };
enum { SILENT_SECONDS = 60, SILENT_SECONDS_IN_SHUTDOWN = 3 };

static char message[MESSAGE_BYTES], program[PATH_MAX + sizeof WORKER_SUFFIX];
static int trouble_code;
static pid_t own_worker;

/* A process reads these once, as it starts. Any other variable reaches the worker with each call. */
static const char *const START_VARIABLES[] = {
    "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "LD_PRELOAD", "OPENSSL_CONF", "PYTHONHOME", "PYTHONPATH", NULL,
};

/* Recovery takes any code up to 125 for the end of the WAL. Only a standby may go on after trouble. */
static int code_for_trouble(int count, char **arguments)
{
    if (count > 1 && !strcmp(arguments[1], "push"))
        return EXIT_FAILED;
    for (int number = 1; number < count; number++)
        if (!strcmp(arguments[number], "--strict"))
            return EXIT_STOP_RECOVERY;
    return access("standby.signal", F_OK) ? EXIT_STOP_RECOVERY : EXIT_FAILED;
}

static _Noreturn void fail(const char *action, const char *hint)
{
    fprintf(stderr, "bbpipe-wal: error: cannot %s%s%s\nbbpipe-wal: hint: %s\n", action, errno ? ": " : "",
            errno ? strerror(errno) : "", hint);
    exit(trouble_code);
}

static void require(bool is_done, const char *action)
{
    if (!is_done)
        fail(action, "check the limits on processes and open files, and any sandbox that the server runs in");
}

/* FNV-1a. The name only has to keep apart the workers of one user. */
static uint64_t add_to_hash(uint64_t hash, const void *data, size_t count)
{
    for (const unsigned char *byte = data; count--; byte++)
        hash = (hash ^ *byte) * 0x100000001B3;
    return hash;
}

static uint64_t add_text_to_hash(uint64_t hash, const char *text)
{
    return add_to_hash(hash, text, strlen(text) + 1);
}

/* Whether the first `length` bytes of `path`, which are none or end in a slash, name a data directory. */
static bool is_data_directory(const char *path, int length, struct stat *status)
{
    snprintf(message, MESSAGE_BYTES, "%.*sglobal/pg_control", length, path);
    if (access(message, F_OK))
        return false;
    snprintf(message, MESSAGE_BYTES, "%.*s.", length, path);
    return !stat(message, status);
}

/* The one whose pg_wal an argument names, or else the current one. All zeros if there is none. */
static struct stat find_data_directory(int count, char **arguments)
{
    struct stat status = {0};

    for (int number = count - 1; number > 0; number--)
        for (const char *found = arguments[number]; (found = strstr(found, "pg_wal")); found++)
            if (is_data_directory(arguments[number], found - arguments[number], &status))
                return status;
    is_data_directory("", 0, &status);
    return status;
}

static bool is_url(const char *argument)
{
    const char *colon = argument + strcspn(argument, ":/=");

    return !strncmp(colon, "://", 3);
}

static socklen_t name_worker(struct sockaddr_un *address, int count, char **arguments)
{
    struct stat data = find_data_directory(count, arguments), root, own;

    /* Containers may share the names of sockets, but not their root. */
    require(!stat("/", &root) && !stat(program, &own), "look at the root directory and at its own file");
    uint64_t facts[] = {geteuid(),   getegid(),  root.st_dev, root.st_ino, data.st_dev,
                        data.st_ino, own.st_dev, own.st_ino,  own.st_ctime};
    uint64_t hash = add_to_hash(0xCBF29CE484222325, facts, sizeof facts);

    for (const char *const *name = START_VARIABLES; *name; name++)
        hash = add_text_to_hash(hash, getenv(*name) ? getenv(*name) : "");
    /* A process has one environment, and each remote place may have keys of its own, to write and to read. */
    for (int number = 2; number < count; number++)
        if (is_url(arguments[number]))
            hash = add_text_to_hash(add_text_to_hash(hash, arguments[1]), arguments[number]);
    /* An abstract name, which starts with a zero, vanishes with the worker. */
    int length = sprintf(address->sun_path + 1, "bbpipe-wal/%016llx", (unsigned long long)hash);

    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

static int new_socket(void)
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

    require(fd >= 0, "make a socket");
    return fd;
}

/*
 * pip writes its Python's path into a script's first line as it is. The kernel would end that path at a space, or after
 * 255 bytes. Returns only if the line is not just the path of a program.
 */
static void run_with_interpreter(const char *script)
{
    FILE *file = fopen(script, "re");

    if (file && fgets(message, MESSAGE_BYTES, file) && !strncmp(message, "#!", 2)) {
        message[strcspn(message, "\n")] = 0;
        execl(message + 2, message + 2, script, NULL);
    }
}

/* The worker gets a session of its own, so that the signals for this call do not end it. */
static void start_worker(int listener)
{
    own_worker = fork();
    require(own_worker >= 0, "start its worker");
    if (own_worker)
        return;
    setsid();
    dup2(listener, LISTENER_FD);
    fcntl(LISTENER_FD, F_SETFD, 0);
    strcat(program, WORKER_SUFFIX);
    run_with_interpreter(program);
    execl(program, program, NULL);
    fprintf(stderr, "bbpipe-wal: error: cannot run %s: %s\n", program, strerror(errno));
    /* A postmaster that is a container's first process inherits this one, and takes most other codes for a crash. */
    _exit(0);
}

/* Returns a connection to the worker, or -1 if it was just coming or going. */
static int reach_worker(struct sockaddr_un *address, socklen_t *length, bool *is_own)
{
    int fd = new_socket();
    struct ucred peer;
    socklen_t peer_bytes = sizeof peer;

    if (!connect(fd, (struct sockaddr *)address, *length)) {
        require(!getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes), "learn whose its worker is");
        if (peer.uid == geteuid())
            return fd;
        fputs("bbpipe-wal: warning: another user holds the name of its worker, so it cannot work ahead\n", stderr);
        /* Without a name, the kernel picks a free one. */
        *length = sizeof address->sun_family;
        close(fd);
        fd = new_socket();
    }
    int listener = new_socket();

    if (bind(listener, (struct sockaddr *)address, *length)) {
        require(errno == EADDRINUSE, "name a socket");
        close(fd);
        fd = -1;
    } else {
        *length = sizeof *address;
        require(!getsockname(listener, (struct sockaddr *)address, length) && !listen(listener, SOMAXCONN) &&
                    !connect(fd, (struct sockaddr *)address, *length),
                "listen for its worker");
        start_worker(listener);
        *is_own = true;
    }
    close(listener);
    return fd;
}

static size_t write_request(int count, char **arguments)
{
    require(getcwd(message, MESSAGE_BYTES), "find the current directory");
    size_t used = strlen(message) + 1;

    for (int number = 1; number < count; number++) {
        size_t length = strlen(arguments[number]) + 1;

        errno = E2BIG;
        if (used + length > MESSAGE_BYTES)
            fail("take its arguments", "shorten them to 64 KiB");
        memcpy(message + used, arguments[number], length);
        used += length;
    }
    return used;
}

/* The environment may be larger than a message. */
static bool send_environment(int fd)
{
    size_t used = 1;

    message[0] = '+';
    for (char **variable = environ; *variable; variable++)
        for (size_t position = 0, length = strlen(*variable) + 1; position < length; position++) {
            message[used++] = (*variable)[position];
            if (used == MESSAGE_BYTES) {
                if (send(fd, message, used, MSG_NOSIGNAL) < 0)
                    return false;
                used = 1;
            }
        }
    message[0] = '.';
    return send(fd, message, used, MSG_NOSIGNAL) > 0;
}

static bool is_server_stopping(void)
{
    int fd = open("postmaster.pid", O_RDONLY | O_CLOEXEC);
    ssize_t count = read(fd, message, MESSAGE_BYTES);

    close(fd);
    return count > 0 && memmem(message, count, "\nstopping", strlen("\nstopping"));
}

/*
 * A worker gives a sign of life twice a second, however long a call takes. One that has frozen is killed, since it
 * would keep none of its deadlines. A worker that this call has just started may be slow to load, and is waited for.
 */
static bool await_message(int fd, bool is_own)
{
    struct pollfd wanted = {.fd = fd, .events = POLLIN};
    struct ucred peer;
    socklen_t peer_bytes = sizeof peer;

    for (int seconds = 1; !poll(&wanted, 1, 1000); seconds++)
        if (seconds >= SILENT_SECONDS || (seconds >= SILENT_SECONDS_IN_SHUTDOWN && !is_own && is_server_stopping())) {
            fputs("bbpipe-wal: warning: its worker gives no sign of life, and is ended\n", stderr);
            if (is_own)
                kill(own_worker, SIGKILL);
            else if (!getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes) && peer.pid > 0)
                kill(peer.pid, SIGKILL);
            return false;
        }
    return true;
}

static int ask(int fd, size_t request_bytes, bool is_own)
{
    ssize_t count;

    if (send(fd, message, request_bytes, MSG_NOSIGNAL) < 0 || !send_environment(fd))
        return NO_ANSWER;
    while (await_message(fd, is_own) && (count = recv(fd, message, MESSAGE_BYTES, 0)) > 0) {
        if (message[0] == 'x')
            return (unsigned char)message[1];
        fwrite(message + 1, 1, count - 1, message[0] == '1' ? stdout : stderr);
    }
    return NO_ANSWER;
}

int main(int count, char **arguments)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    bool is_own = false;

    trouble_code = code_for_trouble(count, arguments);
    /* No socket may take the number of a standard stream that was closed. */
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        require(fcntl(fd, F_GETFD) >= 0 || open("/dev/null", O_RDWR) == fd, "open /dev/null");
    require(readlink("/proc/self/exe", program, PATH_MAX) > 0, "find its own file in /proc");
    socklen_t length = name_worker(&address, count, arguments);

    /* A push or a fetch can safely be repeated, so a call that meets a worker's end goes to a new worker. */
    for (int tries = 0; tries < MOST_TRIES && !is_own; tries++) {
        if (tries)
            usleep(1000 * tries);
        int fd = reach_worker(&address, &length, &is_own);

        if (fd >= 0) {
            int code = ask(fd, write_request(count, arguments), is_own);

            if (code != NO_ANSWER)
                return code;
            close(fd);
        }
    }
    errno = 0;
    fail("get an answer from its worker", "install bbpipe again if an error stands above; otherwise, see what killed it");
}
