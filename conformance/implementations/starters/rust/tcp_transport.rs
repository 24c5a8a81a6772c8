//! A sample transport, for you to replace. It passes every rule.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::ModelError;

type Result<T> = std::result::Result<T, ModelError>;

const MAX_WORLD_SIZE: usize = 1 << 16;
/// The first bytes of HTTP, of TLS and of a big-endian rank all read as this or more.
const FIRST_STRAY_RANK: usize = 1 << 16;
/// More than a socket holds, yet a peer that keeps writing cannot hold up a close.
const MAX_DRAINED_BYTES: u64 = 1 << 26;

/// Not an argument of the constructors, so that they keep the signatures of `yscv-model`.
static TIMEOUT: Mutex<Option<Duration>> = Mutex::new(None);

pub struct TcpTransport {
    rank: usize,
    links: Vec<Link>,
    timeout: Option<Duration>,
}

impl TcpTransport {
    /// Limits the join and each call of transports made from now on. By default they wait for ever.
    pub fn set_timeout(timeout: Duration) -> Result<()> {
        *TIMEOUT.lock().map_err(error)? = Some(timeout);
        Ok(())
    }

    /// Listens on `address`, and returns once every worker has announced itself.
    pub fn coordinator(address: &str, world_size: usize) -> Result<Self> {
        if world_size == 0 {
            return Err(error("world_size must be > 0"));
        }
        if world_size > MAX_WORLD_SIZE {
            return Err(error(format!("world_size {world_size} is too large")));
        }
        Self::admit(&bind(address)?, world_size)
    }

    /// Connects to a coordinator that is already listening.
    pub fn worker(address: &str, rank: usize) -> Result<Self> {
        if rank == 0 {
            return Err(error(
                "worker rank must be > 0; use coordinator() for rank 0",
            ));
        }
        let announcement = word(rank, "rank")?;
        let timeout = *TIMEOUT.lock().map_err(error)?;
        let announce = || {
            let mut stream = connect(address, timeout)?;
            stream.set_nodelay(true)?;
            stream.write_all(&announcement)?;
            Ok(stream)
        };
        let stream = announce().map_err(|cause: io::Error| {
            error(format!(
                "worker rank {rank} failed to connect to {address}: {cause}"
            ))
        })?;
        let links = vec![Link { rank: 0, stream }];
        Ok(Self {
            rank,
            links,
            timeout,
        })
    }

    fn admit(listener: &TcpListener, world_size: usize) -> Result<Self> {
        let (start, timeout) = (Instant::now(), *TIMEOUT.lock().map_err(error)?);
        listener.set_nonblocking(true).map_err(error)?;
        let mut newcomers = Vec::new();
        let mut links: Vec<Link> = Vec::new();
        while links.len() + 1 < world_size {
            let link = next_worker(listener, &mut newcomers, start, timeout).map_err(|cause| {
                let present = links
                    .iter()
                    .zip(1..)
                    .take_while(|(it, rank)| it.rank == *rank);
                let missing = present.count() + 1;
                error(format!("the join failed without rank {missing}: {cause}"))
            })?;
            if !(1..world_size).contains(&link.rank) {
                return Err(error(format!("invalid worker rank {}", link.rank)));
            }
            match links.binary_search_by_key(&link.rank, |known| known.rank) {
                Ok(_) => return Err(error(format!("two workers announced rank {}", link.rank))),
                Err(place) => links.insert(place, link),
            }
        }
        Ok(Self {
            rank: 0,
            links,
            timeout,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn world_size(&self) -> WorldSize {
        WorldSize((self.rank == 0).then_some(self.links.len() + 1))
    }

    pub fn send(&self, peer: usize, values: &[f32]) -> Result<()> {
        let link = self.link(peer)?;
        let frame = encode(values)?;
        self.call(|| link.write(&frame))
    }

    pub fn recv(&self, peer: usize) -> Result<Vec<f32>> {
        let link = self.link(peer)?;
        self.call(|| link.read(None))
    }

    /// Replaces `buffer` with the sum of every rank's. A failure leaves it unchanged.
    pub fn allreduce_sum(&self, buffer: &mut [f32]) -> Result<()> {
        let sum = self.call(|| self.round(buffer))?;
        buffer.copy_from_slice(&sum);
        Ok(())
    }

    /// A socket's own timeout would restart with every byte. Instead a thread watches the whole
    /// call, and at the deadline shuts the connections down, which ends any read or write.
    fn call<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(timeout) = self.timeout else {
            return self.hang_up_after(work());
        };
        self.hang_up_after(thread::scope(|scope| {
            let (working, finished) = mpsc::channel::<()>();
            let watch = move || {
                let is_late = finished.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout);
                if is_late {
                    self.links.iter().for_each(Link::shut_down);
                }
                is_late
            };
            let started = thread::Builder::new().spawn_scoped(scope, watch);
            let watcher = started.map_err(error)?;
            let outcome = work();
            drop(working);
            match (watcher.join().expect("the watcher panicked"), outcome) {
                (false, outcome) => outcome,
                (true, Ok(_)) => Err(error("timed out")),
                // The cause names the rank that the call was waiting for.
                (true, Err(ModelError::TransportError(cause))) => {
                    Err(error(format!("timed out: {cause}")))
                }
            }
        }))
    }

    fn round(&self, own: &[f32]) -> Result<Vec<f32>> {
        if self.rank != 0 {
            self.links[0].write(&encode(own)?)?;
            return self.links[0].read(Some(own.len()));
        }
        let mut sum = own.to_vec();
        for values in self.read_each(own.len())? {
            for (total, term) in sum.iter_mut().zip(values) {
                *total += term;
            }
        }
        let frame = encode(&sum)?;
        self.links.iter().try_for_each(|link| link.write(&frame))?;
        Ok(sum)
    }

    /// Reads from the workers at once, so that a silent one does not hide a dead one.
    fn read_each(&self, count: usize) -> Result<Vec<Vec<f32>>> {
        if let [link] = &self.links[..] {
            // Starting a thread would cost more than a short frame does.
            return Ok(vec![link.read(Some(count))?]);
        }
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for (index, link) in self.links.iter().enumerate() {
                let sender = sender.clone();
                let read = move || sender.send((index, link.read(Some(count))));
                let started = thread::Builder::new().spawn_scoped(scope, read);
                self.hang_up_after(started.map_err(error))?;
            }
            drop(sender);
            let mut frames = vec![Vec::new(); self.links.len()];
            for (index, outcome) in &outcomes {
                // Hanging up also ends the reads that still wait.
                frames[index] = self.hang_up_after(outcome)?;
            }
            Ok(frames)
        })
    }

    fn link(&self, peer: usize) -> Result<&Link> {
        let count = self.links.len();
        self.links.get(peer).ok_or_else(|| {
            error(format!(
                "peer index {peer} out of range (have {count} peers)"
            ))
        })
    }

    /// Hanging up at a failure tells the other ranks, and keeps stale frames out of later rounds.
    fn hang_up_after<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            self.links.iter().for_each(Link::hang_up);
        }
        outcome
    }
}

/// `None`, shown as `?`, on a worker: it is never told the size.
pub struct WorldSize(pub Option<usize>);

impl fmt::Display for WorldSize {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(size) => write!(out, "{size}"),
            None => write!(out, "?"),
        }
    }
}

/// Gives training code the all-reduce alone.
pub struct TcpAllReduceAggregator(TcpTransport);

impl TcpAllReduceAggregator {
    pub fn new(transport: TcpTransport) -> Self {
        Self(transport)
    }

    pub fn allreduce_sum(&self, gradients: &mut [f32]) -> Result<()> {
        self.0.allreduce_sum(gradients)
    }
}

/// Both ends of a world of 2, the coordinator first.
pub fn loopback_pair() -> Result<(TcpTransport, TcpTransport)> {
    let listener = bind("127.0.0.1:0")?;
    let address = listener.local_addr().map_err(error)?;
    let worker = TcpTransport::worker(&address.to_string(), 1)?;
    Ok((TcpTransport::admit(&listener, 2)?, worker))
}

/// The connection to one other rank.
struct Link {
    rank: usize,
    stream: TcpStream,
}

impl Link {
    fn write(&self, frame: &[u8]) -> Result<()> {
        (&self.stream)
            .write_all(frame)
            .map_err(|cause| self.blame(cause))
    }

    fn read(&self, expected: Option<usize>) -> Result<Vec<f32>> {
        let count = read_word(&self.stream).map_err(|cause| self.blame(cause))?;
        if let Some(own) = expected.filter(|&own| own != count) {
            return Err(self.blame(format!(
                "allreduce length mismatch: expected {own}, got {count}"
            )));
        }
        // The body grows as bytes arrive, so a false count allocates nothing.
        let (mut body, size) = (Vec::new(), 4 * count as u64);
        let read = (&self.stream).take(size).read_to_end(&mut body);
        if read.map_err(|cause| self.blame(cause))? as u64 != size {
            return Err(self.blame("the stream ended inside a frame"));
        }
        let value = |it: &[u8]| f32::from_le_bytes([it[0], it[1], it[2], it[3]]);
        Ok(body.chunks_exact(4).map(value).collect())
    }

    fn hang_up(&self) {
        self.drain();
        self.shut_down();
        // A later call could still read what has arrived in between.
        self.drain();
    }

    fn shut_down(&self) {
        // This fails only if the connection has gone already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Closing over unread bytes resets the connection, which drops frames still on their way out.
    fn drain(&self) {
        if self.stream.set_nonblocking(true).is_ok() {
            // This fails once nothing is left.
            let _ = io::copy(&mut (&self.stream).take(MAX_DRAINED_BYTES), &mut io::sink());
        }
    }

    fn blame(&self, cause: impl fmt::Display) -> ModelError {
        error(format!("rank {}: {cause}", self.rank))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.drain();
    }
}

/// Tries each newcomer in turn, so that a silent one blocks nobody. Each has its bytes so far.
fn next_worker(
    listener: &TcpListener,
    newcomers: &mut Vec<(TcpStream, Vec<u8>)>,
    start: Instant,
    timeout: Option<Duration>,
) -> io::Result<Link> {
    loop {
        time_left(start, timeout)?;
        match listener.accept() {
            Ok((stream, _)) => {
                stream.set_nonblocking(true)?;
                newcomers.push((stream, Vec::new()));
            }
            // The standard library cannot wait on several sockets at once.
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(1));
            }
            Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
            Err(cause) => return Err(cause),
        }
        for index in (0..newcomers.len()).rev() {
            let (stream, bytes) = &mut newcomers[index];
            let read = stream.take(4 - bytes.len() as u64).read_to_end(bytes);
            if matches!(read, Err(cause) if cause.kind() == ErrorKind::WouldBlock) {
                continue;
            }
            let (stream, bytes) = newcomers.swap_remove(index);
            let rank = read_word(&bytes[..]).unwrap_or(FIRST_STRAY_RANK);
            if rank < FIRST_STRAY_RANK {
                stream.set_nonblocking(false)?;
                stream.set_nodelay(true)?;
                return Ok(Link { rank, stream });
            }
        }
    }
}

/// Tries each of the host's addresses, all within the one timeout.
fn connect(address: &str, timeout: Option<Duration>) -> io::Result<TcpStream> {
    let start = Instant::now();
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in address.to_socket_addrs()? {
        outcome =
            outcome.or_else(|_| TcpStream::connect_timeout(&candidate, time_left(start, timeout)?));
    }
    outcome
}

fn time_left(start: Instant, timeout: Option<Duration>) -> io::Result<Duration> {
    let left = timeout
        .unwrap_or(Duration::MAX)
        .checked_sub(start.elapsed());
    left.ok_or(ErrorKind::TimedOut.into())
}

fn error(message: impl ToString) -> ModelError {
    ModelError::TransportError(message.to_string())
}

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .map_err(|cause| error(format!("coordinator failed to bind {address}: {cause}")))
}

fn word(number: usize, meaning: &str) -> Result<[u8; 4]> {
    u32::try_from(number)
        .map(u32::to_le_bytes)
        .map_err(|_| error(format!("{meaning} {number} does not fit in a u32")))
}

fn read_word(mut source: impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

fn encode(values: &[f32]) -> Result<Vec<u8>> {
    let mut frame = word(values.len(), "length")?.to_vec();
    frame.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    Ok(frame)
}
