//! A sample tcpreduce transport, for you to replace. It passes every rule.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{mpsc, Mutex, RwLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::ModelError;

type Result<T> = std::result::Result<T, ModelError>;

const MAX_WORLD_SIZE: usize = 1 << 16;
/// The coordinator drops a connection that announces this rank or higher. The first four bytes of
/// HTTP, of TLS and of a big-endian rank all decode to such a number.
const FIRST_STRAY_RANK: usize = 1 << 16;
/// A close discards at most this much unread input. That is more than a socket's buffer holds, and
/// the limit keeps a peer that never stops writing from blocking the close.
const MAX_DRAINED_BYTES: u64 = 1 << 26;
/// A blocked read or write wakes up this often, to check for a timeout or a failure elsewhere.
const TICK: Duration = Duration::from_millis(50);

/// The timeout is global, so that the constructors have the same signatures as in `yscv-model`.
static TIMEOUT: Mutex<Option<Duration>> = Mutex::new(None);

pub struct TcpTransport {
    rank: usize,
    peer_count: usize,
    /// The first failure empties this list, which closes the connections.
    links: RwLock<Vec<Link>>,
    has_failed: AtomicBool,
    timeout: Option<Duration>,
}

impl TcpTransport {
    /// Limits the join and each call of all transports made later. By default there is no limit.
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
            stream.write_all(&announcement)?;
            Link::new(0, stream)
        };
        let link = announce().map_err(|cause: io::Error| {
            error(format!(
                "worker rank {rank} failed to connect to {address}: {cause}"
            ))
        })?;
        Ok(Self::new(rank, vec![link], timeout))
    }

    fn new(rank: usize, links: Vec<Link>, timeout: Option<Duration>) -> Self {
        Self {
            rank,
            peer_count: links.len(),
            links: RwLock::new(links),
            has_failed: AtomicBool::new(false),
            timeout,
        }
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
        Ok(Self::new(0, links, timeout))
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn world_size(&self) -> WorldSize {
        WorldSize((self.rank == 0).then_some(self.peer_count + 1))
    }

    pub fn send(&self, peer: usize, values: &[f32]) -> Result<()> {
        self.check_peer(peer)?;
        let frame = encode(values)?;
        self.call(|call| call.peer(peer).write_frame(&frame))
    }

    pub fn recv(&self, peer: usize) -> Result<Vec<f32>> {
        self.check_peer(peer)?;
        self.call(|call| call.peer(peer).read_frame(None))
    }

    /// Replaces `buffer` with its sum over all ranks. A failure leaves it unchanged.
    pub fn allreduce_sum(&self, buffer: &mut [f32]) -> Result<()> {
        let sum = self.call(|call| match self.rank {
            0 => call.coordinate(buffer),
            _ => call.contribute(buffer),
        })?;
        buffer.copy_from_slice(&sum);
        Ok(())
    }

    /// Runs `work`, and closes every connection if it fails. That tells the peers of the failure,
    /// and keeps stale frames out of later rounds. A shutdown is not enough: a peer that is blocked
    /// in a write can miss it for minutes.
    fn call<T>(&self, work: impl FnOnce(&Call) -> Result<T>) -> Result<T> {
        let links = self.links.read().map_err(error)?;
        if self.has_failed.load(Ordering::SeqCst) {
            return Err(error("the transport is closed"));
        }
        let call = Call {
            transport: self,
            links: &links,
            start: Instant::now(),
        };
        let outcome = call.noting_failure(work(&call));
        drop(links);
        if outcome.is_err() {
            self.links.write().map_err(error)?.clear();
        }
        outcome
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        let count = self.peer_count;
        if peer >= count {
            return Err(error(format!(
                "peer index {peer} out of range (have {count} peers)"
            )));
        }
        Ok(())
    }
}

/// One call in progress. The timeout counts from its start, however many bytes arrive.
struct Call<'a> {
    transport: &'a TcpTransport,
    links: &'a [Link],
    start: Instant,
}

impl Call<'_> {
    fn contribute(&self, own: &[f32]) -> Result<Vec<f32>> {
        self.peer(0).write_frame(&encode(own)?)?;
        self.peer(0).read_frame(Some(own.len()))
    }

    fn coordinate(&self, own: &[f32]) -> Result<Vec<f32>> {
        let mut sum = own.to_vec();
        for values in self.read_each(own.len())? {
            for (total, term) in sum.iter_mut().zip(values) {
                *total += term;
            }
        }
        let frame = encode(&sum)?;
        (0..self.links.len()).try_for_each(|index| self.peer(index).write_frame(&frame))?;
        Ok(sum)
    }

    /// Reads from all workers at once, so that a dead worker is noticed while another is silent.
    fn read_each(&self, count: usize) -> Result<Vec<Vec<f32>>> {
        if self.links.len() == 1 {
            // Starting a thread would take longer than reading a short frame.
            return Ok(vec![self.peer(0).read_frame(Some(count))?]);
        }
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for index in 0..self.links.len() {
                let sender = sender.clone();
                let read = move || sender.send((index, self.peer(index).read_frame(Some(count))));
                let started = thread::Builder::new().spawn_scoped(scope, read);
                self.noting_failure(started.map_err(error))?;
            }
            drop(sender);
            let mut frames = vec![Vec::new(); self.links.len()];
            for (index, outcome) in &outcomes {
                frames[index] = self.noting_failure(outcome)?;
            }
            Ok(frames)
        })
    }

    fn peer(&self, index: usize) -> Peer<'_> {
        let link = &self.links[index];
        Peer { call: self, link }
    }

    /// Records a failure, so that blocked reads and writes give up within one `TICK`.
    fn noting_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            self.transport.has_failed.store(true, Ordering::SeqCst);
        }
        outcome
    }
}

/// A connection in use by one call. Its reads and writes fail once the call times out or fails.
#[derive(Clone, Copy)]
struct Peer<'a> {
    call: &'a Call<'a>,
    link: &'a Link,
}

impl Peer<'_> {
    fn write_frame(mut self, frame: &[u8]) -> Result<()> {
        self.write_all(frame).map_err(|cause| self.blame(cause))
    }

    fn read_frame(self, expected: Option<usize>) -> Result<Vec<f32>> {
        let count = read_word(self).map_err(|cause| self.blame(cause))?;
        if let Some(own) = expected.filter(|&own| own != count) {
            return Err(self.blame(format!(
                "allreduce length mismatch: expected {own}, got {count}"
            )));
        }
        // The body grows as bytes arrive, so a huge count alone allocates nothing.
        let (mut body, size) = (Vec::new(), 4 * count as u64);
        let read = self.take(size).read_to_end(&mut body);
        if read.map_err(|cause| self.blame(cause))? as u64 != size {
            return Err(self.blame("the stream ended inside a frame"));
        }
        let value = |it: &[u8]| f32::from_le_bytes([it[0], it[1], it[2], it[3]]);
        Ok(body.chunks_exact(4).map(value).collect())
    }

    fn attempt(self, mut step: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let transport = self.call.transport;
        while !transport.has_failed.load(Ordering::SeqCst) {
            time_left(self.call.start, transport.timeout)?;
            match step(&self.link.stream) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }

    fn blame(self, cause: impl fmt::Display) -> ModelError {
        error(format!("rank {}: {cause}", self.link.rank))
    }
}

impl Read for Peer<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.attempt(|mut stream| stream.read(bytes))
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The number of ranks. A worker is never told it, and has `None`, which prints as `?`.
pub struct WorldSize(pub Option<usize>);

impl fmt::Display for WorldSize {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(size) => write!(out, "{size}"),
            None => write!(out, "?"),
        }
    }
}

/// Wraps a transport for training code, which needs only the all-reduce.
pub struct TcpAllReduceAggregator(TcpTransport);

impl TcpAllReduceAggregator {
    pub fn new(transport: TcpTransport) -> Self {
        Self(transport)
    }

    pub fn allreduce_sum(&self, gradients: &mut [f32]) -> Result<()> {
        self.0.allreduce_sum(gradients)
    }
}

/// Returns a coordinator and a worker that are connected to each other.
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
    fn new(rank: usize, stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(TICK))?;
        Ok(Self { rank, stream })
    }
}

impl Drop for Link {
    /// Discards unread input. A close with unread input resets the connection, which drops frames
    /// not yet delivered.
    fn drop(&mut self) {
        if self.stream.set_nonblocking(true).is_ok() {
            // The copy ends with `WouldBlock` once no input is left.
            let _ = io::copy(&mut (&self.stream).take(MAX_DRAINED_BYTES), &mut io::sink());
        }
    }
}

/// Returns the next connection that announces a rank. `newcomers` holds the other connections, each
/// with the bytes read so far. They are polled in turn, so a silent client cannot block the join.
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
                return Link::new(rank, stream);
            }
        }
    }
}

/// Tries each of the host's addresses in turn. The timeout covers all the attempts together.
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
