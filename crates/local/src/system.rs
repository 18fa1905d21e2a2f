//! The system calls that no safe wrapper offers. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use neap_model::Account;
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::time::{ClockId, clock_gettime};

use crate::inherited_environment;

/// The number of the descriptor that `hand_down` passes on.
pub const HANDED_DOWN: RawFd = 3;

/// As it was before it was raised.
static OPEN_FILES: OnceLock<Rlimit> = OnceLock::new();

/// For a process that serves many connections. What it starts has the usual limit, which `select` needs.
pub fn raise_open_files() {
    let usual = OPEN_FILES.get_or_init(|| rustix::process::getrlimit(Resource::Nofile));
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: usual.maximum, ..*usual });
}

pub fn hand_down(command: &mut Command, descriptor: OwnedFd) {
    // SAFETY: it duplicates a descriptor that the closure owns, onto one that the child is about to lose.
    let pass = move || check(unsafe { libc::dup2(descriptor.as_raw_fd(), HANDED_DOWN) });
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(pass) };
}

fn check(outcome: c_int) -> io::Result<()> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Has a command start as a task would: in a session of its own and in its cgroup, with its account, directory and umask.
pub fn confine(
    command: &mut Command,
    task: &crate::protocol::Spawn,
    cgroup: Option<OwnedFd>,
    has_terminal: bool,
) -> io::Result<()> {
    use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
    let account = task.account.as_ref().map(|account| {
        (Uid::from_raw(account.uid), Gid::from_raw(account.gid), crate::accounts::groups(account))
    });
    let (directory, umask) = (CString::new(task.directory.as_os_str().as_encoded_bytes())?, task.umask);
    let enter = move || {
        rustix::process::setsid()?;
        has_terminal.then(|| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())).transpose()?;
        cgroup.as_ref().map(|cgroup| rustix::io::write(cgroup, b"0")).transpose()?;
        if let Some((uid, gid, groups)) = &account {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            set_thread_res_uid(*uid, *uid, *uid)?;
            rustix::thread::set_no_new_privs(true)?;
        }
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
        Ok(rustix::process::chdir(directory.as_c_str())?)
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// This very program, to be started with a clean environment, out of reach of the caller's terminal.
pub fn own_program_detached() -> Command {
    // The link works even after an upgrade has replaced the file, but it names the process `exe`.
    let program = std::env::current_exe().ok().filter(|program| program.exists());
    let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
    command.env_clear().envs(inherited_environment()).current_dir("/");
    let open_files = OPEN_FILES.get().copied();
    let detach = move || {
        rustix::process::setsid()?;
        open_files.map(|usual| rustix::process::setrlimit(Resource::Nofile, usual)).transpose()?;
        // Whatever the caller left open, a lock or a pipe that somebody waits on, must not live on here.
        // SAFETY: it only sets a flag on descriptors. Kernels before 5.11 refuse, and that is harmless.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
    command
}

fn signal_set(signals: &[c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), *signal));
        set.assume_init()
    }
}

/// A descriptor that is readable when a child has ended. Call it before any thread is started.
///
/// It also stops ignoring what `nohup` or a shell's `&` ignored, since tasks would inherit that.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    let set = signal_set(&[libc::SIGCHLD]);
    // SAFETY: the set is initialised, no handler is replaced, and the new descriptor has no other owner.
    unsafe {
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGCHLD] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

/// Whether the calling thread has children of its own, apart from those of the process's other threads.
pub(crate) fn thread_has_children() -> bool {
    let mut info = MaybeUninit::zeroed();
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WNOTHREAD;
    // SAFETY: `info` is only written to.
    unsafe { libc::waitid(libc::P_ALL, 0, info.as_mut_ptr(), options) == 0 }
}

/// Takes over a descriptor that this process kept open across `exec`. Call it once for each.
pub(crate) fn inherit(descriptor: RawFd) -> OwnedFd {
    // SAFETY: the earlier program gave up the descriptor, and nothing in this one knows of it.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

/// From the system's user database, with its groups.
pub(crate) fn account_named(name: &str) -> Option<Account> {
    let c_name = CString::new(name).ok()?;
    let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    let (mut texts, mut groups) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    let mut count = groups.len() as c_int;
    // SAFETY: each buffer comes with its length. `found` is null or points to `entry`, whose texts are in `texts`.
    let (uid, gid, home) = unsafe {
        libc::getpwnam_r(c_name.as_ptr(), entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found);
        let entry = found.as_ref()?;
        libc::getgrouplist(c_name.as_ptr(), entry.pw_gid, groups.as_mut_ptr(), &mut count);
        let home = entry.pw_dir.as_ref().and_then(|home| CStr::from_ptr(home).to_str().ok());
        (entry.pw_uid, entry.pw_gid, home.map(String::from))
    };
    Some(Account { name: name.into(), uid, gid, groups: groups.get(..count as usize)?.into(), home })
}

/// Nanoseconds since boot, on the clock that `/proc` dates processes by.
pub(crate) fn uptime() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub(crate) struct Child<'a> {
    pub program: &'a CStr,
    pub arguments: &'a [CString],
    pub environment: &'a [CString],
    pub directory: &'a CStr,
    pub stdio: [BorrowedFd<'a>; 3],
    /// A file that a process joins a cgroup by.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The child notes its pid and `uptime` at this offset of this file, before it can do anything else.
    pub ledger: (BorrowedFd<'a>, u64),
    pub open_files: Rlimit,
    pub umask: u32,
    /// Whom it becomes, with which further groups.
    pub account: Option<(Uid, Gid, Vec<Gid>)>,
}

struct Shared<'a> {
    child: &'a Child<'a>,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    failure: Option<io::Error>,
}

/// Starts a child in a session of its own, as the subreaper of its descendants, and returns its pid.
///
/// `std` would `fork` to do that, and copying the page tables costs a fifth of a short task's time.
/// A child that fails to execute is reaped here.
///
/// A child of another account is forked all the same, and reports a failure by its exit. That account could
/// stop it before it executes, and the keeper must neither wait for it nor share memory with it then.
pub(crate) fn spawn(child: &Child) -> io::Result<u32> {
    let pointers =
        |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
    let mut shared = Shared {
        child,
        arguments: pointers(child.arguments),
        environment: pointers(child.environment),
        failure: None,
    };
    // `execvpe` copies the argument list onto the stack for a script that has no `#!` line.
    let mut stack = Vec::<u128>::with_capacity(4096 + child.arguments.len());
    let flags = libc::SIGCHLD | if child.account.is_none() { libc::CLONE_VM | libc::CLONE_VFORK } else { 0 };
    // SAFETY: the child has a copy of `shared` and the stack, or this thread sleeps until it has executed or
    // exited, so they outlive its use of them. The keeper handles no signals, so none can run in the child.
    let pid = unsafe {
        libc::clone(start, stack.as_mut_ptr().add(stack.capacity()).cast(), flags, (&raw mut shared).cast())
    };
    if pid == -1 {
        return Err(io::Error::last_os_error());
    }
    match shared.failure {
        None => Ok(pid as u32),
        Some(error) => {
            rustix::process::waitpid(
                rustix::process::Pid::from_raw(pid),
                rustix::process::WaitOptions::empty(),
            )?;
            Err(error)
        }
    }
}

/// Runs in the child, in the parent's memory: it must not allocate, lock or unwind.
extern "C" fn start(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed its `Shared`, and does not touch it until this child is gone from its memory.
    let shared = unsafe { &mut *shared.cast::<Shared>() };
    shared.failure = Some(prepare(shared.child).err().unwrap_or_else(|| {
        // SAFETY: both lists end in a null, and point to strings that outlive the call.
        unsafe {
            libc::execvpe(
                shared.child.program.as_ptr(),
                shared.arguments.as_ptr(),
                shared.environment.as_ptr(),
            )
        };
        io::Error::last_os_error()
    }));
    if shared.child.account.is_some() {
        let message = b"neap: cannot start the task under its queue's account\n";
        _ = rustix::io::write(rustix::stdio::stderr(), message);
    }
    127
}

fn prepare(child: &Child) -> io::Result<()> {
    let pid = rustix::process::setsid()?;
    let entry = u128::from(uptime()) << 64 | pid.as_raw_nonzero().get() as u128;
    // On a full disk the marker in its environment has to do.
    _ = rustix::io::pwrite(child.ledger.0, &entry.to_le_bytes(), child.ledger.1);
    // Descendants that detach themselves then stay in its tree for as long as it lives.
    rustix::process::set_child_subreaper(Some(pid))?;
    if let Some(cgroup) = child.cgroup {
        rustix::io::write(cgroup, b"0")?;
    }
    // SAFETY: these change only the child's own descriptors and signals.
    unsafe {
        for (target, source) in (0..).zip(child.stdio) {
            libc::dup2(source.as_raw_fd(), target);
        }
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_SETMASK, &signal_set(&[]), std::ptr::null_mut());
    }
    rustix::process::setrlimit(Resource::Nofile, child.open_files)?;
    if let Some((uid, gid, groups)) = &child.account {
        // SAFETY: this child has its own table of descriptors, and uses none of these again.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
        // The C library's forms of these would signal the threads of the keeper, which are not here.
        rustix::thread::set_thread_groups(groups)?;
        rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
        rustix::thread::set_thread_res_uid(*uid, *uid, *uid)?;
        // Until it executes, its memory is a copy of the keeper's, with other tasks' secrets.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        rustix::thread::set_no_new_privs(true)?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(child.umask & 0o777));
    // Last, so that a link in its place leads nowhere that the account could not go.
    Ok(rustix::process::chdir(child.directory)?)
}

/// A proxy's buffers come and go with each burst of requests, and glibc would give their pages back to the kernel each time.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number in the allocator, under that one's lock.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 8 << 20);
    }
}
