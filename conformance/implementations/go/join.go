// This file creates a Transport by joining a world, as the coordinator or as a worker.
// A timeout limits the join and each later call. 0 means no limit.

package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"
)

const (
	maxWorldSize = 1 << 16
	// The coordinator drops a connection that announces this rank or higher. The first four bytes
	// of HTTP, of TLS and of a big-endian rank all decode to such a number.
	firstStrayRank = 1 << 16
)

// Coordinator listens on address, and returns once every worker has announced itself.
func Coordinator(address string, worldSize int64, timeout time.Duration) (*Transport, error) {
	if err := checkWorldSize(worldSize); err != nil {
		return nil, err
	}
	listeners, err := listen(address)
	if err != nil {
		return nil, fmt.Errorf("coordinator failed to bind %s: %w", address, err)
	}
	defer closeAll(listeners)
	return admit(listeners, worldSize, timeout)
}

// Worker connects to a coordinator that is already listening.
func Worker(address string, rank, worldSize int64, timeout time.Duration) (*Transport, error) {
	if rank <= 0 {
		return nil, errors.New("worker rank must be > 0; use coordinator() for rank 0")
	}
	if err := checkWorldSize(worldSize); err != nil {
		return nil, err
	}
	if rank >= worldSize {
		return nil, fmt.Errorf("invalid worker rank %d in a world of %d", rank, worldSize)
	}
	conn, err := net.DialTimeout("tcp", address, timeout)
	if err != nil {
		return nil, fmt.Errorf("worker rank %d failed to connect to %s: %w", rank, address, err)
	}
	if err := binary.Write(conn, binary.LittleEndian, uint32(rank)); err != nil {
		conn.Close()
		return nil, fmt.Errorf("worker rank %d failed to announce itself: %w", rank, err)
	}
	peers := []*peer{{rank: 0, conn: conn}}
	return &Transport{rank: rank, worldSize: worldSize, timeout: timeout, peers: peers}, nil
}

// LoopbackPair returns a coordinator and a worker that are connected to each other.
func LoopbackPair(timeout time.Duration) (coordinator, worker *Transport, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	if worker, err = Worker(listener.Addr().String(), 1, 2, timeout); err != nil {
		return nil, nil, err
	}
	if coordinator, err = admit([]net.Listener{listener}, 2, timeout); err != nil {
		worker.Close()
		return nil, nil, err
	}
	return coordinator, worker, nil
}

func checkWorldSize(worldSize int64) error {
	if worldSize <= 0 {
		return errors.New("world_size must be > 0")
	}
	if worldSize > maxWorldSize {
		return fmt.Errorf("world_size %d is over the limit of %d", worldSize, maxWorldSize)
	}
	return nil
}

// listen binds every address of the host, since a worker may pick any of them.
func listen(address string) ([]net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	ips, err := net.LookupHost(host)
	if err != nil {
		return nil, err
	}
	var listeners []net.Listener
	tried := map[string]bool{}
	for _, ip := range ips {
		if tried[ip] {
			continue
		}
		tried[ip] = true
		var listener net.Listener
		if listener, err = net.Listen("tcp", net.JoinHostPort(ip, port)); err == nil {
			listeners = append(listeners, listener)
		} else if errors.Is(err, syscall.EADDRINUSE) {
			closeAll(listeners)
			return nil, err
		}
	}
	// Ignore other errors if any address works: localhost may resolve to ::1 while IPv6 is off.
	if len(listeners) == 0 {
		return nil, err
	}
	return listeners, nil
}

func closeAll(listeners []net.Listener) {
	for _, listener := range listeners {
		listener.Close()
	}
}

// acceptor reads all new connections at once, so that a silent client cannot block the join.
type acceptor struct {
	arrivals chan *peer
	failures chan error
	over     chan struct{}
}

func admit(listeners []net.Listener, worldSize int64, timeout time.Duration) (*Transport, error) {
	a := acceptor{make(chan *peer), make(chan error, len(listeners)), make(chan struct{})}
	defer close(a.over)
	for _, listener := range listeners {
		go a.accept(listener)
	}
	var expired <-chan time.Time
	if timeout != 0 {
		timer := time.NewTimer(timeout)
		defer timer.Stop()
		expired = timer.C
	}
	t := &Transport{worldSize: worldSize, timeout: timeout, peers: make([]*peer, worldSize-1)}
	for range t.peers {
		var err error
		select {
		case p := <-a.arrivals:
			if err = t.seat(p); err != nil {
				p.conn.Close()
			}
		case err = <-a.failures:
		case <-expired:
			err = fmt.Errorf("timed out waiting for ranks %v to join", t.missingRanks())
		}
		if err != nil {
			t.Close()
			return nil, err
		}
	}
	return t, nil
}

func (a acceptor) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			a.failures <- err
			return
		}
		go a.greet(conn)
	}
}

func (a acceptor) greet(conn net.Conn) {
	var announcement [4]byte
	announced := make(chan error, 1)
	go func() {
		_, err := io.ReadFull(conn, announcement[:])
		announced <- err
	}()
	select {
	case err := <-announced:
		if rank := binary.LittleEndian.Uint32(announcement[:]); err == nil && rank < firstStrayRank {
			select {
			case a.arrivals <- &peer{rank: int64(rank), conn: conn}:
				return
			case <-a.over:
			}
		}
	case <-a.over:
	}
	conn.Close()
}

func (t *Transport) seat(p *peer) error {
	if p.rank == 0 || p.rank >= t.worldSize {
		return fmt.Errorf("invalid worker rank %d", p.rank)
	}
	if t.peers[p.rank-1] != nil {
		return fmt.Errorf("two workers announced rank %d", p.rank)
	}
	t.peers[p.rank-1] = p
	return nil
}

func (t *Transport) missingRanks() (ranks []int) {
	for index, p := range t.peers {
		if p == nil {
			ranks = append(ranks, index+1)
		}
	}
	return ranks
}
