// This file implements Send, Recv and the all-reduce. join.go creates the Transport.

package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"syscall"
	"time"
)

// Without a limit, four bytes from a peer could make this process allocate 16 GiB.
const maxElements = 1 << 26

// A close discards at most this much unread input. That is more than a socket's buffer holds, and
// the limit keeps a peer that never stops writing from blocking the close.
const maxDrainedBytes = 1 << 26

var errClosed = errors.New("the transport is closed")

// Transport holds one rank's connections to its peers, and serves one call at a time. After any
// failure but a bad argument, it closes itself. That tells the peers of the failure, and keeps
// stale frames out of later rounds.
type Transport struct {
	rank, worldSize int64
	timeout         time.Duration
	peers           []*peer
	closed          bool
}

type peer struct {
	rank int64
	conn net.Conn
	body []byte // the values of the last frame read, as they were on the wire
}

// Rank is 0 for the coordinator.
func (t *Transport) Rank() int64 { return t.rank }

// WorldSize is the number of ranks.
func (t *Transport) WorldSize() int64 { return t.worldSize }

// Close closes every connection.
func (t *Transport) Close() {
	t.closed = true
	for _, p := range t.peers {
		if p != nil {
			hangUp(p.conn)
		}
	}
}

// Send writes one frame to a peer.
func (t *Transport) Send(index int64, values []float32) error {
	p, err := t.peerAt(index)
	if err != nil {
		return err
	}
	if err := checkLength(int64(len(values))); err != nil {
		return err
	}
	return t.write([]*peer{p}, values, deadlineAfter(t.timeout))
}

// Recv reads one frame of any length from a peer.
func (t *Transport) Recv(index int64) ([]float32, error) {
	p, err := t.peerAt(index)
	if err != nil {
		return nil, err
	}
	if err := t.read([]*peer{p}, checkLength, deadlineAfter(t.timeout)); err != nil {
		return nil, err
	}
	values := make([]float32, len(p.body)/4)
	decode(values, p.body)
	return values, nil
}

// AllReduceSum replaces buffer with its sum over all ranks. A failure leaves it unchanged.
func (t *Transport) AllReduceSum(buffer []float32) error {
	if err := checkLength(int64(len(buffer))); err != nil {
		return err
	}
	deadline := deadlineAfter(t.timeout)
	sameLength := func(count int64) error {
		if count != int64(len(buffer)) {
			return fmt.Errorf("allreduce length mismatch: expected %d, got %d", len(buffer), count)
		}
		return nil
	}
	if t.rank != 0 {
		if err := t.write(t.peers, buffer, deadline); err != nil {
			return err
		}
		if err := t.read(t.peers, sameLength, deadline); err != nil {
			return err
		}
		decode(buffer, t.peers[0].body)
		return nil
	}
	if err := t.read(t.peers, sameLength, deadline); err != nil {
		return err
	}
	sum := append([]float32(nil), buffer...)
	for _, p := range t.peers {
		for i := range sum {
			sum[i] += element(p.body, i)
		}
	}
	if err := t.write(t.peers, sum, deadline); err != nil {
		return err
	}
	copy(buffer, sum)
	return nil
}

// Aggregator wraps a Transport for training code, which needs only the all-reduce.
type Aggregator struct{ Transport *Transport }

// Aggregate replaces gradients with their sum over all ranks.
func (a Aggregator) Aggregate(gradients []float32) error {
	return a.Transport.AllReduceSum(gradients)
}

func (t *Transport) peerAt(index int64) (*peer, error) {
	if index < 0 || index >= int64(len(t.peers)) {
		return nil, fmt.Errorf("peer index %d out of range (have %d peers)", index, len(t.peers))
	}
	return t.peers[index], nil
}

func (t *Transport) write(peers []*peer, values []float32, deadline time.Time) error {
	frame := encode(values)
	return t.withEach(peers, deadline, func(p *peer) error {
		_, err := p.conn.Write(frame)
		return err
	})
}

func (t *Transport) read(peers []*peer, checkCount func(int64) error, deadline time.Time) error {
	return t.withEach(peers, deadline, func(p *peer) error {
		var header [4]byte
		if _, err := io.ReadFull(p.conn, header[:]); err != nil {
			return err
		}
		count := int64(binary.LittleEndian.Uint32(header[:]))
		if err := checkCount(count); err != nil {
			return err
		}
		if int64(cap(p.body)) < 4*count {
			p.body = make([]byte, 4*count)
		}
		p.body = p.body[:4*count]
		_, err := io.ReadFull(p.conn, p.body)
		return err
	})
}

// withEach serves all the peers at once, so that a dead peer is noticed while another is silent.
func (t *Transport) withEach(peers []*peer, deadline time.Time, step func(*peer) error) error {
	if t.closed {
		return errClosed
	}
	outcomes := make(chan error, len(peers))
	serve := func(p *peer) {
		err := p.conn.SetDeadline(deadline)
		if err == nil {
			err = step(p)
		}
		if err != nil {
			err = fmt.Errorf("rank %d: %w", p.rank, err)
		}
		outcomes <- err
	}
	for _, p := range peers {
		if len(peers) == 1 {
			serve(p) // Waking another thread would take longer than moving a short frame.
		} else {
			go serve(p)
		}
	}
	var first error
	for range peers {
		if err := <-outcomes; err != nil && first == nil {
			first = err
			t.Close() // This also interrupts the steps that are still blocked.
		}
	}
	return first
}

// hangUp discards unread input and closes conn. A close with unread input resets the connection,
// which drops frames not yet delivered.
func hangUp(conn net.Conn) {
	// Read the non-blocking descriptor directly, because conn.Read would wait for more input.
	if raw, err := conn.(syscall.Conn).SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) {
			var unread [1 << 14]byte
			for drained := 0; drained < maxDrainedBytes; drained += len(unread) {
				if size, _ := syscall.Read(int(fd), unread[:]); size <= 0 {
					break
				}
			}
		})
	}
	conn.Close()
}

// deadlineAfter returns the zero time, which means no deadline, if timeout is 0.
func deadlineAfter(timeout time.Duration) time.Time {
	if timeout == 0 {
		return time.Time{}
	}
	return time.Now().Add(timeout)
}

func checkLength(count int64) error {
	if count > maxElements {
		return fmt.Errorf("a frame of %d elements is over the limit of %d", count, maxElements)
	}
	return nil
}

func encode(values []float32) []byte {
	frame := make([]byte, 4+4*len(values))
	binary.LittleEndian.PutUint32(frame, uint32(len(values)))
	for i, value := range values {
		binary.LittleEndian.PutUint32(frame[4+4*i:], math.Float32bits(value))
	}
	return frame
}

func decode(values []float32, body []byte) {
	for i := range values {
		values[i] = element(body, i)
	}
}

func element(body []byte, index int) float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(body[4*index:]))
}
